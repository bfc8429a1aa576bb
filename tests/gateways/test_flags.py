import os
import pwd
import signal
import socket

import greenstalk
import psutil
import pytest

from tests.gateways import clients as g
from tests.support import wait_until


def listening(server):
    connections = psutil.Process(server.pid).net_connections("inet")
    return [each.laddr.ip for each in connections if each.status == psutil.CONN_LISTEN]


def test_the_gateways_are_off_unless_asked_for_and_then_on_loopback(serve, gateways):
    assert listening(serve()) == ["127.0.0.1"]
    assert listening(gateways()) == ["127.0.0.1"] * 3


def test_the_access_list_is_obeyed(gateways, write):
    server = gateways("--acl", write("acl", "deny all"))
    assert [client.input.read() for client in (server.beanstalk(), server.gearman())] == [b"", b""]


def test_unix_sockets_and_their_journals(serve, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    server = serve("--beanstalk", "unix:b.sock", "--gearman", "unix:g.sock")
    with greenstalk.Client("b.sock") as client, socket.socket(socket.AF_UNIX) as sock:
        id = client.put("kept")
        sock.connect("g.sock")
        sock.sendall(b"getpid\n")
        assert sock.recv(100) == b"OK %d\n" % server.pid
    server.process.kill()
    server.wait()
    serve("--beanstalk", f"unix:{tmp_path}/b.sock")
    with greenstalk.Client("b.sock") as client:
        assert client.peek(id).body == "kept"


def test_sigusr1_refuses_new_jobs_and_serves_the_old(gateways):
    server = gateways()
    beanstalk, gearman = server.beanstalk(), server.gearman()
    beanstalk.ask(g.put(b"old"))
    os.kill(server.pid, signal.SIGUSR1)
    wait_until(lambda: "draining" in server.stderr)
    assert (beanstalk.ask(g.put(b"new")), beanstalk.stats()["draining"]) == (b"DRAINING", "true")
    assert server.beanstalk().ask(b"reserve") == b"RESERVED 1 3\r\nold"
    assert gearman.ask(g.SUBMIT_JOB_BG, b"f", b"", b"new")[1].startswith(b"QUEUE_ERROR")


def test_a_clean_stop_does_not_count_against_a_running_job(gateways):
    server = gateways("--job-retries", 1)
    worker = server.gearman()
    handle = worker.submit(b"f", b"x")
    worker.send(g.CAN_DO, b"f")
    worker.grab()
    os.kill(server.pid, signal.SIGTERM)
    server.succeed()
    assert gateways(after=server).gearman().rows(b"show jobs") == [handle + b"\t0\t0\t1"]


def test_a_detached_server_listens_when_the_command_returns(start, connect, tmp_path):
    port = g.free_port()
    start("pyqs-server", "-p", 0, "--beanstalk", f"localhost:{port}", "--detach", "--pid-file", "pid").succeed()
    pid = int((tmp_path / "pid").read_text())
    try:
        assert connect(g.Beanstalk, port).stats()["pid"] == str(pid)
    finally:
        os.kill(pid, signal.SIGTERM)


def test_the_user_to_run_as(script):
    nobody = pwd.getpwnam("nobody")
    program = script("""
        import os
        from pyqs.cli.features.gateways import switch_user

        switch_user("nobody")
        print(os.getuid(), os.getgid(), os.environ["HOME"])
    """)
    if os.getuid() == 0:
        assert program.succeed().split() == [str(nobody.pw_uid), str(nobody.pw_gid), nobody.pw_dir]
    else:
        assert "only root can" in program.wait().stderr


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--beanstalk", "host"], "takes PORT, HOST:PORT or unix:PATH"),
        (["--gearman", "70000"], "not a port"),
        (["--gearman", 0, "--max-job-size", 2**30], "--max-job-size must be"),
        (["--gearman", 0, "--job-retries", -1], "--job-retries must be"),
        (["--gearman", 0, "--fsync", -1], "--fsync"),
        (["--gearman", 0, "--user", "no such user"], "no user named"),
    ],
)
def test_a_wrong_flag_is_explained(start, flags, message):
    server = start("pyqs-server", "-p", 0, *flags).wait()
    assert server.status == 2 and message in server.stderr and "Traceback" not in server.stderr


def test_a_port_or_a_journal_in_use_and_a_damaged_journal_are_explained(gateways, start, tmp_path):
    def complaint(*flags):
        server = start("pyqs-server", "-p", 0, *flags).wait()
        assert server.status == 2 and "Traceback" not in server.stderr
        return server.stderr

    server, path = gateways("--journal", "jobs"), tmp_path / "jobs/beanstalk.sqlite"
    assert "already in use" in complaint("--beanstalk", server.beanstalk_port)
    assert "in use by another server" in complaint("--beanstalk", 0, "--journal", "jobs")
    server.beanstalk().ask(g.put(b"x"))
    os.kill(server.pid, signal.SIGTERM)
    server.succeed()
    damaged = path.read_bytes()[:4096].ljust(path.stat().st_size, b"\xaa")
    path.write_bytes(damaged)
    assert "damaged" in complaint("--beanstalk", 0, "--journal", "jobs")
    assert path.read_bytes() == damaged
