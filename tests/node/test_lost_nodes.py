"""Nodes that die, stop or are cut off, and owners that do."""

import contextlib
import ctypes
import os
import signal
import threading

import psutil
import pytest

import pyqs
from pyqs.wire.address import Address
from tests.proxy import Proxy
from tests.support import is_alive, wait_until
from tests.tasks import echo


@pytest.fixture
def proxied(serve, start):
    """(client, node, proxy), with the node's links going through the proxy."""
    opened = []

    def proxied(grace):
        server = serve("--grace", grace)
        proxy = Proxy(Address.parse(server.uri).port)
        opened.extend([proxy.close, (client := pyqs.connect(server.uri))._client.abort])
        return client, start("pyqs-node", f":{proxy.port}"), proxy

    yield proxied
    for close in opened:
        close()


@pytest.mark.parametrize("victims", ["the supervisor", "all its processes"])
def test_a_dead_nodes_tasks_go_back_without_a_grace_period_or_a_retry(serve, start, gate, victims):
    server = serve("--grace", 600)
    node = start("pyqs-node", server.uri)
    with pyqs.connect(server.uri) as client:
        future = client.submit(gate.wait, "done")
        wait_until(lambda: gate.arrivals)
        family = node.family()
        for pid in family if victims == "all its processes" else [node.pid]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not any(map(is_alive, family)))
        start("pyqs-node", server.uri)
        gate.open()
        assert future.result(30) == "done"


def test_a_cut_link_costs_no_rerun(proxied, gate):
    client, _, proxy = proxied(grace=600)
    future = client.submit(gate.wait, "done")
    ((worker, _),) = wait_until(lambda: gate.arrivals)
    proxy.refusing = True
    proxy.cut()
    client.submit(echo).cancel()  # the server has by now seen the links close
    gate.open()
    proxy.refusing = False
    assert future.result(30) == "done"
    assert client.submit(os.getpid).result(30) == worker
    assert len(gate.arrivals) == 1


def test_a_silent_node_loses_its_task_after_the_grace_period_and_may_come_back(proxied, start, gate):
    client, node, proxy = proxied(grace=1)
    future = client.submit(gate.wait, "done")
    wait_until(lambda: gate.arrivals)
    proxy.freeze()
    other = start("pyqs-node", client.uri)
    wait_until(lambda: len(gate.arrivals) == 2)
    other.process.kill()
    proxy.thaw()
    gate.open()
    assert future.result(30) == "done"
    assert client.submit(os.getpid).result(30) in node.family()


def test_holding_the_gil_is_not_death_on_a_node_or_in_the_caller(gate, caplog):
    def work():
        gate.sign()
        return ctypes.PyDLL(None).sleep(2)

    with pyqs.Cluster(1, grace=1) as cluster:
        future = cluster.submit(work)
        wait_until(lambda: gate.arrivals)
        ctypes.PyDLL(None).sleep(3)
        assert future.result(30) == 0
    assert len(gate.arrivals) == 1 and not caplog.records


def test_a_stopped_worker_is_replaced_after_the_grace_period(gate):
    with pyqs.Cluster(1, grace=1) as cluster:
        future = cluster.submit(gate.wait, "done")
        os.kill(wait_until(lambda: gate.arrivals)[0][0], signal.SIGSTOP)
        gate.open()
        assert future.result(30) == "done"


@pytest.mark.parametrize("generations_up", [1, 2])
def test_a_cluster_outlives_its_forker_and_its_supervisor(cluster, gate, generations_up):
    future = cluster.submit(gate.wait, "done")
    ((worker, _),) = wait_until(lambda: gate.arrivals)
    psutil.Process(worker).parents()[generations_up - 1].kill()
    wait_until(lambda: len(gate.arrivals) == 2 and not is_alive(worker))
    gate.open()
    assert future.result(30) == "done"


def test_a_cluster_that_keeps_losing_its_node_says_so(cluster):
    def kill_the_supervisor():
        psutil.Process().parents()[1].kill()
        threading.Event().wait()

    with pytest.raises(pyqs.Error, match="no node is left"):
        cluster.submit(kill_the_supervisor).result(60)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("use", ["with cluster: cluster.submit(work).result()", "cluster.submit(work).result()"])
def test_a_script_takes_its_workers_and_their_children_with_it(script, tmp_path, how, use):
    program = script(
        f"""
        import ctypes, pathlib, pyqs, subprocess
        def work():
            subprocess.Popen(["sleep", "600"])
            pathlib.Path("started").touch()
            ctypes.PyDLL(None).sleep(600)
        cluster = pyqs.Cluster(2)
        {use}
        """,
        env=os.environ | {"TMPDIR": str(tmp_path)},
    )
    wait_until((tmp_path / "started").exists)
    family = program.family()
    os.killpg(program.pid, how)
    assert program.wait(5).status == -how
    wait_until(lambda: not any(map(is_alive, family)), timeout=5)
    assert not list(tmp_path.glob("pyqs-*"))


@pytest.mark.parametrize("handler", ["finally: cluster.shutdown()", "except KeyboardInterrupt: sys.exit(1)"])
def test_one_ctrl_c_is_enough_for_a_script_that_handles_it(script, tmp_path, handler):
    program = script(f"""
        import os, pyqs, sys, time
        cluster = pyqs.Cluster(1)
        try: cluster.submit(lambda: (os.mkdir("started"), time.sleep(600))).result()
        {handler}
    """)
    wait_until((tmp_path / "started").exists)
    program.process.send_signal(signal.SIGINT)
    assert program.wait(5).status != 0


def test_a_forked_child_neither_uses_the_cluster_nor_keeps_it_alive(script):
    program = script("""
        import os, pyqs, time
        with pyqs.Cluster(1) as cluster:
            worker = cluster.submit(os.getpid).result()
            if not os.fork():
                try: cluster.submit(print)
                except pyqs.Error: cluster.shutdown(); print(worker, os.getpid(), flush=True)
            time.sleep(600)
    """)
    worker, child = map(int, wait_until(lambda: program.stdout).split())
    program.process.kill()
    try:
        wait_until(lambda: not is_alive(worker), timeout=5)
    finally:
        os.kill(child, signal.SIGKILL)


def test_a_node_gives_up_when_its_patience_runs_out(start, tmp_path):
    node = start("pyqs-node", f"PYRO:pyqs@./u:{tmp_path}/none", "--patience", 0.2).wait()
    assert node.status == 1 and "cannot reach a server" in node.stderr
