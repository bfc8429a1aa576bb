"""The user's key: one self-signed certificate that both ends of a TCP connection hold and trust."""

import os
import ssl

from pyqs import config
from pyqs.errors import UsageError

# PEM readers skip text outside the armour, so the format's version can stand here.
_HEADER = b"# pyqs key, format 1. Whoever holds this file can run code on your servers and nodes.\n"


def default_key() -> str:
    """The path of the user's key, which is made on first use."""
    import tempfile

    path = config.directory("config") / "key.pem"
    if not path.exists():
        with tempfile.NamedTemporaryFile(dir=path.parent) as draft:
            draft.write(make_key())
            draft.flush()
            os.fsync(draft.fileno())
            try:
                os.link(draft.name, path)
            except FileExistsError:
                return str(path)  # another process made it first, and may be using it already
    return str(path)


def tls_context(key: str | None, *, server: bool) -> ssl.SSLContext:
    """Mutual TLS with the key at that path, or with the user's own."""
    path = key or default_key()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False  # the key is the identity; host names say nothing more
    context.verify_mode = ssl.CERT_REQUIRED
    if server:
        context.num_tickets = 0
    try:
        context.load_cert_chain(path)
        context.load_verify_locations(path)
    except OSError as error:
        cause = "it is not a pyqs key" if isinstance(error, ssl.SSLError) else error.strerror
        raise UsageError(
            f"cannot use the key {path}: {cause}; save what `pyqs-manage key` prints on the server's host"
        ) from None
    return context


def make_key() -> bytes:
    import datetime
    import ipaddress

    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    secret = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "pyqs")])
    # A stock Pyro5 client compares these with the host that it dialled.
    hosts = [x509.DNSName("localhost"), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(secret.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(datetime.datetime(2000, 1, 1))  # a host with a wrong clock can still join
        .not_valid_after(datetime.datetime(9999, 12, 31))
        .add_extension(x509.SubjectAlternativeName(hosts), critical=False)
        .sign(secret, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = secret.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return _HEADER + private + certificate.public_bytes(pem)
