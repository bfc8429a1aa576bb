"""A node behaves the same however it was started."""

import os
import signal
import subprocess
import sys
import time

import pytest

import pyqs
from tests.support import is_alive, require, wait_until


@pytest.fixture(params=["local", "ssh", "asyncssh", "slurm"])
def node(request):
    """node(**options) describes a node of one kind."""
    if request.param == "local":
        return pyqs.Node
    if request.param == "slurm":
        login = request.getfixturevalue("login_node")
        return lambda **options: login.node(slurm={"cpus_per_task": 2}, **options)
    sshd = request.getfixturevalue("sshd")
    return lambda **options: sshd.node(ssh_client=request.param, **options)


def test_results_errors_and_output(node, capfd):
    large = os.urandom(5_000_000)
    with pyqs.Cluster(hosts=[node(processes=2)]) as cluster:
        assert list(cluster.map(lambda x: x * x, range(2000))) == [x * x for x in range(2000)]
        assert cluster.submit(lambda data: data[::-1], large).result() == large[::-1]
        with pytest.raises(ZeroDivisionError):
            cluster.submit(lambda: 1 / 0).result()
        with pytest.raises(pyqs.WorkerCrashed):
            cluster.submit(os._exit, 3).result()
        cluster.submit(print, "from afar").result()
    assert "from afar" in capfd.readouterr().out


def test_the_options_of_a_node(node, write, tmp_path):
    write("files/neighbour.py", "ANSWER = 42")
    loaded = write("files/loaded.py", "import builtins, neighbour; builtins.ANSWER = neighbour.ANSWER")
    directory = write("a b'%j$x/file", "").parent
    described = node(
        processes=1,
        load=[loaded, tmp_path / "files/neighbour.py"],
        group="fast",
        directory=directory,
        env={"GIVEN": "it's $5"},
        setup=f"source {write('activate', 'export MADE=$GIVEN!')}\r\ntrue\r\n",
        nice=2,
    )
    with pyqs.Cluster(hosts=[described]) as cluster:
        look = cluster.options(group="fast").submit(
            lambda: (eval("ANSWER"), os.getcwd(), os.getenv("MADE"), os.nice(0))
        )
        assert look.result() == (42, str(directory), "it's $5!", os.nice(0) + 2)
    assert os.listdir(directory) == ["file"]


def test_a_scripts_own_modules_travel(node, write, tmp_path, monkeypatch):
    write("travelling.py", "def double(x): return 2 * x")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "travelling", raising=False)
    with pyqs.Cluster(hosts=[node(processes=1)]) as cluster:
        assert cluster.submit(__import__("travelling").double, 4).result() == 8


def test_a_load_file_that_fails_breaks_the_cluster(node, write, capfd):
    broken = node(processes=1, load=write("broken.py", "raise KeyError('in the file')"))
    with pytest.raises(pyqs.Error, match="no node is left") as caught, pyqs.Cluster(hosts=[broken]) as cluster:
        cluster.submit(int).result()
    said = f"{caught.value}{capfd.readouterr().err}"
    assert "pyqs-node: cannot load" in said and "in the file" in said


def test_a_node_that_is_killed_is_replaced(node, tmp_path):
    def supervisor():
        return int(subprocess.check_output(["ps", "-o", "ppid=", "-p", str(os.getppid())]))

    def task():
        if not (tmp_path / "began").exists():
            (tmp_path / "began").touch()
            time.sleep(100)
        return "done"

    with pyqs.Cluster(hosts=[node(processes=1)]) as cluster:
        pid = cluster.submit(supervisor).result()
        future = cluster.submit(task)
        wait_until((tmp_path / "began").exists)
        os.kill(pid, signal.SIGKILL)
        assert future.result(20) == "done"


def test_nothing_outlives_the_run(node):
    def start_daemon():
        return os.getpid(), subprocess.Popen(["sleep", "100"]).pid

    with pyqs.Cluster(hosts=[node(processes=1)]) as cluster:
        pids = cluster.submit(start_daemon).result()
    wait_until(lambda: not any(map(is_alive, pids)), timeout=5)


@pytest.mark.parametrize("crashes", [False, True])
def test_read_only_folders_of_a_task_are_removed(write, tmp_path, crashes):
    powerless = f"{require('setpriv')} --bounding-set=-dac_override" if os.getuid() == 0 else ""
    python = write("python", f'#!/bin/sh\nexec {powerless} {sys.executable} "$@"')
    python.chmod(0o700)
    (scratch := tmp_path / "scratch").mkdir()

    def task():
        folder = pyqs.Temporary.directory().parent.with_name("locked")
        (folder / "inside").mkdir(parents=True)
        folder.chmod(0o500)
        if crashes:
            os._exit(1)

    with pyqs.Cluster(hosts=[pyqs.Node(processes=1, python=python, env={"TMPDIR": scratch})]) as cluster:
        error = cluster.submit(task).exception()
        assert isinstance(error, pyqs.WorkerCrashed) if crashes else error is None
    wait_until(lambda: not os.listdir(scratch), timeout=5)


def test_a_tilde_is_the_home_directory_here_too(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with pyqs.Cluster(hosts=[pyqs.Node(processes=1, directory="~")]) as cluster:
        assert cluster.submit(os.getcwd).result() == str(tmp_path)
