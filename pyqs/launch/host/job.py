"""A node inside a Slurm job."""

import contextlib
import json
import os
import socket
import sys

from pyqs.errors import Error
from pyqs.launch.host.resident import settings_in
from pyqs.wire import sockets
from pyqs.wire.address import LOOPBACK, Address

ORDER = "order.json"
START = (
    "import os, sys; folder = os.environ.pop('PYQS_JOB_FOLDER'); sys.path.insert(0, folder + '/code'); "
    "from pyqs.launch.host.job import main; main(folder)"
)

_DIAL_SECONDS = 3


def node_id(base: str, job: str) -> str:
    return f"{base}-{job}"


def main(folder: str) -> None:
    from pyqs.node.main import run

    with open(os.path.join(folder, ORDER)) as file:
        given, names, port = json.load(file)
    settings = settings_in(folder, given)
    settings.id = node_id(settings.id, os.environ["SLURM_JOB_ID"])
    settings.key = os.path.join(folder, "key.pem")
    settings.uri = _find_keeper(names, port, settings.key).uri
    sys.exit(run(settings))


def _find_keeper(names: list[str], port: int, key: str) -> Address:
    if names[0] == socket.gethostname():
        return Address(LOOPBACK, port)
    for name in names:
        with contextlib.suppress(Error), sockets.connect(Address(name, port), key, _DIAL_SECONDS):
            return Address(name, port)
    sys.exit(f"cannot reach port {port} of the host that ran sbatch ({', '.join(names)}); a firewall may be in the way")
