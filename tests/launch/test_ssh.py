import importlib.util
import os
import socket
import time

import psutil
import pytest

import pyqs
from pyqs.launch import hosts
from tests.support import is_alive, require, wait_until
from tests.testbed.network import Line
from tests.testbed.sshd import free_port


def gated(folder):
    """A task that notes each of its runs, and ends when the file `go` appears."""

    def task():
        with (folder / "runs").open("a") as runs:
            runs.write("run\n")
        while not (folder / "go").exists():
            time.sleep(0.01)
        (folder / "done").touch()
        return os.getpid()

    return task


def test_a_bare_host_with_only_its_ssh_port(make_sshd, make_namespace):
    namespace = make_namespace("island")
    sshd = make_sshd(inside=namespace)

    def look():
        return socket.gethostname(), os.getcwd(), pyqs.__file__, importlib.util.find_spec("pytest")

    with pyqs.Cluster(hosts=[sshd.node(processes=1)]) as cluster:
        name, directory, code, installed = cluster.submit(look).result()
        assert (name, directory, installed) == ("island", str(sshd.home), None)
        assert code.startswith(str(sshd.tmp))
        ports = [line.split()[3] for line in namespace.run(require("ss"), "-Hltn").splitlines()]
        assert ports == [f"127.0.0.1:{sshd.port}"]
        assert not [found for found in psutil.Process().net_connections() if found.status == "LISTEN"]
    assert not os.listdir(sshd.tmp) and not os.listdir(sshd.home)


def test_a_named_host_is_a_string_and_errors_carry_its_name(sshd):
    hosts.hosts_file().write_text(f'[lab]\nssh = "testbed"\nssh_config = "{sshd.config}"\nenv = {{ A = "b" }}')
    with pyqs.Cluster(hosts="lab") as cluster:
        assert cluster.submit(os.getenv, "A").result() == "b"
        assert "lab" in str(cluster.submit(os._exit, 1).exception())


def test_bad_hosts_are_named_and_hold_up_no_other(sshd, caplog):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        nodes = [
            sshd.node(sshd.alias("mute", Port=mute.getsockname()[1])),
            sshd.node(sshd.alias("closed", Port=free_port())),
            sshd.node(sshd.alias("slow"), setup="sleep 100"),
            sshd.node(processes=1),
        ]
        with pyqs.Cluster(hosts=nodes) as cluster:
            assert cluster.submit(abs, -1).result() == 1
            wait_until(lambda: "closed: unreachable" in caplog.text)
            assert "mute" not in caplog.text


def test_the_call_fails_if_all_hosts_are_bad(sshd):
    nodes = [f"127.0.0.1:{free_port()}", sshd.node(python="/bin/false"), sshd.node(sshd.alias("b"), setup="false")]
    nodes[0] = sshd.node(nodes[0])
    with pytest.raises(pyqs.Error) as caught:
        pyqs.Cluster(hosts=nodes)
    for reason in f"{nodes[0].ssh}: unreachable", "testbed: no suitable Python", "b: `setup` failed":
        assert reason in str(caught.value)


@pytest.mark.parametrize("client", ["ssh", "asyncssh"])
def test_a_result_made_while_the_link_is_down_comes_in_with_no_rerun(sshd, tmp_path, client):
    with pyqs.Cluster(hosts=[sshd.node(processes=1, ssh_client=client)]) as cluster:
        worker = cluster.submit(os.getpid).result()
        future = cluster.submit(gated(tmp_path))
        wait_until((tmp_path / "runs").exists)
        sshd.stop()
        (tmp_path / "go").touch()
        wait_until((tmp_path / "done").exists)
        sshd.start()
        assert future.result(20) == worker
    assert (tmp_path / "runs").read_text() == "run\n"


def test_a_link_that_falls_silent_is_dialled_again(sshd, tmp_path):
    with Line(sshd.port) as line, pyqs.Cluster(hosts=[sshd.node(sshd.alias("far", Port=line.port))]) as cluster:
        future = cluster.submit(gated(tmp_path))
        wait_until((tmp_path / "runs").exists)
        line.fall_silent()
        (tmp_path / "go").touch()
        future.result(25)
    assert (tmp_path / "runs").read_text() == "run\n"


def test_a_host_that_stays_away_is_given_up_at_both_ends(sshd):
    with pyqs.Cluster(hosts=[sshd.node(processes=1, patience=0.5)]) as cluster:
        worker = cluster.submit(os.getpid).result()
        sshd.stop()
        with pytest.raises(pyqs.Error, match="testbed: the connection was lost"):
            cluster.submit(int).result(20)
        wait_until(lambda: not is_alive(worker) and not os.listdir(sshd.tmp))


def test_a_killed_owner_leaves_nothing_after_the_nodes_patience(sshd, script):
    owner = script(f"""
        import os, time, pyqs
        cluster = pyqs.Cluster(hosts=[pyqs.Node(ssh="testbed", ssh_config="{sshd.config}", patience=0.5)])
        print(cluster.submit(os.getpid).result(), flush=True)
        cluster.submit(time.sleep, 100).result()
    """)
    worker = int(wait_until(lambda: owner.stdout))
    owner.process.kill()
    wait_until(lambda: not is_alive(worker) and not os.listdir(sshd.tmp))


def test_a_keeper_that_is_killed_is_replaced(sshd):
    with pyqs.Cluster(hosts=[sshd.node(processes=1)]) as cluster:
        worker = cluster.submit(os.getpid).result()
        _, supervisor, keeper, *_ = psutil.Process(worker).parents()
        keeper.kill()
        wait_until(lambda: not is_alive(worker))
        assert cluster.submit(os.getpid).result(20) != worker
    wait_until(lambda: not is_alive(supervisor.pid))  # nobody is left to wait for it
    assert not os.listdir(sshd.tmp)


def test_the_folder_of_a_keeper_that_was_killed_with_its_node_is_removed(sshd):
    with pyqs.Cluster(hosts=[sshd.node(processes=1)]) as cluster:
        worker = cluster.submit(os.getpid).result()
        _, supervisor, keeper, *_ = psutil.Process(worker).parents()
        keeper.suspend()
        supervisor.kill()
        keeper.kill()
        wait_until(lambda: not is_alive(worker))
        assert cluster.submit(os.getpid).result(20) != worker
    wait_until(lambda: not os.listdir(sshd.tmp))


def test_more_hosts_than_sshd_lets_log_in_at_once(sshd, caplog):
    sshd.stop()
    with (sshd.folder / "sshd_config").open("a") as config:
        config.write("MaxStartups 2\n")
    sshd.start()
    with pyqs.Cluster(hosts=[sshd.node(processes=1, group=str(n)) for n in range(5)]) as cluster:
        assert len({cluster.options(group=str(n)).submit(os.getpid).result(30) for n in range(5)}) == 5
