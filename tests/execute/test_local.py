"""pyqs-execute with a server and nodes on this machine."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess

import psutil
import pytest

from pyqs.execute.watching import Watcher
from pyqs.monitor import registry
from pyqs.wire.address import Address
from pyqs.wire.keys import make_key
from tests.execute.conftest import results
from tests.support import BIN, ROOT, is_alive, wait_until
from tests.testbed.sshd import free_port

SERVER = "server('s', load='squares.py')\n"
ONE_NODE = SERVER + "node('n', processes=1)\n"


def child(run, word):
    return next(child for child in psutil.Process(run.pid).children() if word in " ".join(child.cmdline()))


def test_the_simple_example(start, tmp_path, log):
    shutil.copytree(ROOT / "examples/simple", tmp_path / "simple")
    run = start("pyqs-execute", "simple/execute.py", "-p", 0)
    assert run.succeed() == log("server.log") == "Result is 32\n"
    assert run.stderr == ""


def test_the_chosen_server_and_nodes_start_with_the_arguments(execute):
    text = """
    server('first', load='missing.py')
    server('s', load='squares.py', args=['--count', 9])
    for name in 'ab':
        node(name, processes=1, env={'WHO': name})
    default(node='a')
    """
    run = execute(text, "-s", "s", "-n", "b", "--", "--count", 2)
    assert results(run.succeed()) == ["0 b", "1 b"]


def test_a_server_runs_in_its_directory_after_its_setup(execute, write, tmp_path):
    write(
        "lab/work/where.py",
        """
        import os, pyqs
        @pyqs.define_server
        def main(server, args):
            print(os.getcwd(), os.environ["A"], os.environ["B"], os.nice(0))
        """,
    )
    run = execute("server('s', load='work/where.py', directory='work', env={'A': '$a'}, setup='export B=b', nice=3)")
    assert run.succeed() == f"{tmp_path}/lab/work $a b {min(19, os.nice(0) + 3)}\n"


def test_nodes_get_the_key_that_the_definition_has_chosen(execute, tmp_path):
    (tmp_path / "other.pem").write_bytes(make_key())
    definition = tmp_path / "lab/squares.py"
    definition.write_text(definition.read_text().replace("define_server", "define_server(key='other.pem')"))
    assert len(results(execute(ONE_NODE).succeed())) == 3


def test_every_process_has_a_log(execute, log):
    run = execute(SERVER + "node('a/b', processes=1, setup='echo greetings')")
    run.succeed()
    assert log("node-a_b.log") == run.stderr == "greetings\n"
    assert "computing 2" in log("server.log")


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (ONE_NODE, ["-s", "x"], "no server 'x'"),
        (ONE_NODE, ["-n", "n,x"], "no node 'x'"),
        (ONE_NODE, ["-p", "http"], "not a port"),
        (ONE_NODE + "server('unused', resum=True)", [], "no server option 'resum'; did you mean 'resume'"),
        (SERVER + "node('n', load='missing.py')", [], "node 'n': there is no file"),
        ("node('n')", [], "no server to start"),
        ("server('s')", [], "has no definition"),
        (ONE_NODE, ["--no-server", "--no-node"], "nothing to start"),
        (ONE_NODE, ["--no-server", "--resume"], "starts none"),
    ],
)
def test_a_mistake_is_an_error_before_anything_starts(execute, tmp_path, text, flags, message):
    run = execute(text, *flags).wait()
    assert run.status == 2
    assert message in run.stderr
    assert "Traceback" not in run.stderr
    assert not (tmp_path / "pyqs_execute_log").exists()


@pytest.mark.parametrize("flags", [[], ["--detach"]])
def test_a_server_that_cannot_start_gives_its_reason_and_status(execute, flags):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        run = execute(ONE_NODE, "-p", taken.getsockname()[1], *flags).wait()
    assert run.status == 2
    assert "already in use" in run.stderr


def test_a_failed_task_makes_the_status_1(execute, write):
    write("lab/bad.py", "import pyqs\nmain = pyqs.define_server(lambda s, _: s.queue.add(pyqs.Task(int, args=['x'])))")
    run = execute("server('s', load='bad.py'); node('n', processes=1)").wait()
    assert run.status == 1
    assert "ValueError" in run.stderr
    assert "no node is left" not in run.stderr


def test_information_marks_what_would_start(execute):
    text = SERVER + "node('t', template=True); node('a'); node('b', ssh='lab'); node('both', members=['a', 'b'])"
    lines = [" ".join(line.split()) for line in execute(text, "-i", "-n", "b", "-p", 7).succeed().splitlines()]
    assert lines[:8] == [
        "Servers:",
        "* s local",
        "Nodes:",
        "- t local",
        "a local",
        "* b ssh lab",
        "# both a, b",
        "Port: 7",
    ]


def test_help_has_the_usage_and_the_definitions_options(execute):
    shown = execute(SERVER + "usage('Squares, 100% exact.')", "--help").succeed()
    assert all(words in shown for words in ("--no-server", "Squares, 100% exact.", "how many squares"))


def test_a_bad_node_holds_up_no_other(execute):
    run = execute(SERVER + "node('bad', python='./no/python'); node('good', processes=1, env={'WHO': 'good'})")
    assert results(run.succeed()) == ["0 good", "1 good", "4 good"]
    assert "the local node bad: " in run.stderr and "no/python" in run.stderr


@pytest.mark.parametrize("options", ["load='broken.py'", "python='./no/python'", "setup='false'"])
def test_the_run_ends_when_no_node_can_work(execute, write, options):
    write("lab/broken.py", "1 / 0")
    run = execute(SERVER + f"node('n', processes=1, {options})").wait()
    assert run.status == 1
    assert "no node is left" in run.stderr


def test_the_run_ends_when_its_last_node_is_told_to_leave(stuck):
    run = stuck(ONE_NODE)
    child(run, "pyqs.node").terminate()
    assert run.wait().status == 1
    assert "no node is left" in run.stderr


def test_a_killed_node_is_replaced(stuck, tmp_path):
    run = stuck(ONE_NODE)
    child(run, "pyqs.node").kill()
    (tmp_path / "gate").touch()
    assert results(run.succeed(timeout=20)) == ["0 None", "1 None", "4 None"]


def test_a_node_from_outside_keeps_the_run_going(stuck, start, log, tmp_path):
    run = stuck("server('s', load='squares.py', log_level='info'); node('n', processes=1)")
    outsider = start("pyqs-node", log("uri"))
    wait_until(lambda: "node 2" in run.stderr)
    child(run, "pyqs.node").terminate()
    wait_until(lambda: run.stdout.count("computing 2") == 2)
    (tmp_path / "gate").touch()
    assert len(results(run.succeed())) == 3
    outsider.succeed()


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)])
def test_nothing_outlives_the_command_and_the_run_can_be_resumed(stuck, execute, tmp_path, number, status):
    run = stuck(ONE_NODE)
    family = run.family()
    os.killpg(run.pid, number)
    assert run.wait().status == status
    wait_until(lambda: not any(map(is_alive, family)), timeout=10)
    (tmp_path / "gate").touch()
    again = execute(ONE_NODE, "--resume", "--", "--gated").succeed()
    assert re.findall(r"computing (\d)", again) == ["2"]


def test_sigterm_says_that_the_run_is_unfinished(stuck):
    run = stuck(ONE_NODE)
    run.process.terminate()
    assert run.wait().status == 143
    assert run.stderr.count("stopped") == 1


def test_so_it_does_before_the_server_listens(execute):
    run = execute("server('s', load='squares.py', setup='echo begun; exec sleep 100')")
    wait_until(lambda: run.stdout)
    run.process.terminate()
    assert run.wait().status == 143
    assert "stopped before it had finished" in run.stderr


def test_ctrl_c_stops_a_run_that_has_not_detached_yet(execute):
    run = execute("server('s', load='squares.py', setup='echo begun; exec sleep 100')", "--detach")
    wait_until(lambda: run.stdout)
    family = run.family()
    os.killpg(run.pid, signal.SIGINT)
    assert run.wait().status == 130
    wait_until(lambda: not any(map(is_alive, family)), timeout=10)


def test_a_server_that_is_ending_is_not_taken_for_stranded(monkeypatch):
    watcher = Watcher(Address("127.0.0.1", free_port()), None)
    status = {"nodes": [], "tasks": {"waiting": 1}, "ending": True}
    monkeypatch.setattr(watcher, "_ask", lambda method: status)
    monkeypatch.setattr("pyqs.execute.watching._LOOK_SECONDS", 0)
    assert not watcher.wait_until_stranded(serving=False)
    status["ending"] = False
    assert watcher.wait_until_stranded(serving=False)


def test_a_server_that_is_stuck_in_a_hook_does_not_outlive_a_kill(execute, write):
    write("lab/stuck.py", "import pyqs, time\nmain = pyqs.define_server(lambda *_: print('in') or time.sleep(600))")
    run = execute("server('s', load='stuck.py')")
    wait_until(lambda: run.stdout)
    family = run.family()
    run.process.kill()
    wait_until(lambda: not any(map(is_alive, family)), timeout=15)


def test_a_killed_server_ends_the_run(stuck):
    run = stuck(ONE_NODE)
    child(run, "pyqs-server").kill()
    assert run.wait().status == 1
    assert "the server was killed by SIGKILL" in run.stderr


def test_a_server_and_its_nodes_can_be_started_apart(execute):
    port = free_port()
    server = execute(ONE_NODE, "--no-node", "-p", port)
    wait_until(lambda: "start a node with" in server.stderr)
    execute(ONE_NODE, "--no-server", "-p", port).succeed()
    assert len(results(server.succeed())) == 3


def test_nodes_alone_give_up_on_a_server_that_never_comes(execute):
    run = execute("node('n', processes=1, patience=0.2)", "--no-server", "-p", free_port()).wait()
    assert run.status == 1
    assert "cannot reach a server" in run.stderr


def test_a_detached_run_goes_on_and_can_be_found_and_stopped(execute, start, log, home):
    run = execute(ONE_NODE, "--detach", "--", "--gated")
    run.succeed()
    [record] = [record for record in registry.records() if record.kind == "execute"]
    assert f"process {record.pid}" in run.stderr
    assert {json.loads(file.read_text())["format"] for file in home.glob("state/processes/*/*.json")} == {1}
    assert os.getsid(record.pid) != run.pid
    wait_until(lambda: len(results(log("server.log"))) == 2)
    assert start("pyqs-manage", "process", "stop").succeed() == f"stopped {record.pid}\n"
    wait_until(lambda: not is_alive(record.pid))
    assert registry.records() == []


def test_the_run_ends_when_nobody_reads_its_output(write, tmp_path):
    write(
        "endless.py",
        """
        import itertools, pyqs
        @pyqs.define_server
        def main(server, args):
            server.add_task_generator(pyqs.Task(abs, args=[n], hook=lambda _, n: print(n)) for n in itertools.count())
        """,
    )
    write("execute.py", "from pyqs.execute import *\nserver('s', load='endless.py', port=0); node('n', processes=1)")
    with subprocess.Popen([BIN / "pyqs-execute", "execute.py"], cwd=tmp_path, stdout=subprocess.PIPE) as run:
        assert run.stdout.readline() == b"0\n"
        run.stdout.close()
        assert run.wait(30) == 1


def test_any_bytes_pass_through_unchanged(execute, write, tmp_path):
    write("lab/raw.py", r"import os, pyqs; main = pyqs.define_server(lambda *_: os.write(1, b'\xff\r\n\xc3'))")
    assert execute("server('s', load='raw.py')").wait().status == 0
    [shown] = tmp_path.glob(".pyqs-execute-*.out")
    assert shown.read_bytes() == b"\xff\r\n\xc3"


def test_a_terminal_gets_a_bar_below_whole_lines(write, execute, tmp_path):
    execute(ONE_NODE, "-i").succeed()
    ours, theirs = os.openpty()
    command = [BIN / "pyqs-execute", "lab/execute.py", "--", "--gated"]
    env = os.environ | {"TERM": "xterm"}
    with (
        subprocess.Popen(command, cwd=tmp_path, stdout=theirs, stderr=theirs, env=env) as run,
        open(ours, "rb", 0) as tty,
    ):
        os.close(theirs)
        seen = b""
        while b"2/3 done" not in seen:
            seen += tty.read(4096)
        (tmp_path / "gate").touch()
        while b"ended after" not in seen:
            seen += tty.read(4096)
        assert run.wait(30) == 0
    screen = re.sub(r"[^\n]*\r\x1b\[K", "", seen.decode())
    assert results(screen) == ["0 None", "1 None", "4 None"]
    assert "done" not in screen
