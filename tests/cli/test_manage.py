import fcntl
import json
import os
import re
import signal
import socket
import stat

import greenstalk
import pytest

from pyqs import config
from tests.monitor.conftest import served  # noqa: F401
from tests.monitor.running import write_definition
from tests.support import is_alive, wait_until

# ruff: noqa: F811


@pytest.fixture
def manage(start):
    """manage(*args) is the command's output. With `status`, it is its message, once it has ended so."""

    def manage(*args, status=0, **options):
        program = start("pyqs-manage", *args, **options).wait()
        assert program.status == status, program.stderr
        return program.stderr if status else program.stdout

    return manage


def test_status_shows_tasks_reasons_and_failures(served, manage):
    server = served(r"""
        for n in range(3):
            add(Task(fail, args=[n], note=f"n={n}"))
        add(Task(gate, args=["a"], note="clear\x1b[2J"))
        add(Task(gate, args=["b"], group="gpu"))
    """)
    server.node()
    snapshot = server.until(failed=3, running=1)
    shown = manage("status")
    assert "Tasks: 0 done, 3 failed, 1 running, 1 waiting" in shown
    assert re.search(r"^ +4 +1 +[\d.]+ m?s +1  clear\\x1b\[2J$", shown, re.MULTILINE)
    assert re.search(r"^group:gpu +1 +0 +0 +0  no node is in the group 'gpu'$", shown, re.MULTILINE)
    assert re.search(r"^3 failures like task 1 \(n=0\) on .*: ValueError: bad input 0$", shown, re.MULTILINE)
    assert shown.count("Traceback") == 1
    assert json.loads(manage("status", "--json", server.uri))["tasks"] == snapshot["tasks"]
    assert re.findall(r"^ +(\d) +(\w+)", manage("jobs", "--limit", 2), re.MULTILINE) == [
        ("4", "running"),
        ("1", "buried"),
    ]
    assert json.loads(manage("jobs", "--json"))[1]["error"] == "ValueError: bad input 0"
    assert [job["id"] for job in json.loads(manage("jobs", server.uri, "--json", "group:gpu"))] == [5]


def test_cancel_retry_and_purge(served, manage):
    server = served("""
        add(Task(needs, args=["x"], hook=show))
        add(Task(fail, args=[2]))
        add(Task(gate, args=["a"], hook=show))
        for name in "bcd":
            add(Task(gate, args=[name], group="gpu"))
    """)
    server.node()
    server.until(failed=2, running=1)
    assert "no waiting or running task 99" in manage("cancel", 99, 3, 4, status=2)
    server.until(cancelled=2, running=0)
    server.open("x")
    assert manage("retry", server.uri, 1) == "1: queued again\n"
    assert [group["error"] for group in server.until(done=1, failed=1)["failures"]] == ["ValueError: bad input 2"]
    wait_until(lambda: server.program.stdout == "result x\n")
    assert manage("purge", "tasks") == "tasks: 1 purged\n"
    assert manage("retry", "tasks") == "tasks: 0 queued again\n"
    assert manage("cancel", "group:gpu") == "group:gpu: 2 cancelled\n"
    server.until(waiting=0, cancelled=4)


def test_a_paused_queue_starts_nothing_while_others_go_on(served, manage):
    server = served('add(Task(abs, args=[-1], priority=9)); add(Task(abs, args=[-2], group="gpu"))')
    assert manage("pause", "tasks") == "tasks: paused, with 1 waiting\n"
    server.node("--group", "gpu")
    server.until(done=1, waiting=1)
    assert server.queue()["reason"] == "the queue is paused"
    assert "tasks: resumed, with 1 waiting\n" in manage("resume")
    server.until(done=2)


def test_a_gateways_queue_is_steered_like_any_other(served, manage, tmp_path):
    server = served("pass", "--beanstalk", f"unix:{tmp_path / 'b'}")
    with greenstalk.Client(str(tmp_path / "b"), use="mail", watch="mail") as client:
        number = client.put("hello")
        client.bury(client.reserve())
        assert re.search(rf"{number}  buried  hello", manage("jobs", "beanstalk:mail"))
        manage("retry", "beanstalk:mail", number)
        assert server.queue("beanstalk:mail")["ready"] == 1
        assert manage("purge", "beanstalk:mail") == "beanstalk:mail: 1 purged\n"


def test_signals_are_confirmed(served, manage):
    server = served("pass")
    node = server.node()
    wait_until(lambda: server.call("status")["nodes"])
    assert "there is no node 7; the nodes are: 1" in manage("signal", server.uri, "node-sleep", 7, status=2)
    manage("signal", server.uri, "node-sleep", 1)
    assert server.call("status")["nodes"][0]["state"] == "asleep"
    manage("signal", "node-wake", 1)
    assert server.call("status")["nodes"][0]["state"] != "asleep"
    manage("signal", "node-exit-after-task", 1)
    node.succeed()
    assert manage("signal", server.uri, "server-exit") == "the server is stopping\n"
    server.program.succeed()
    assert "cannot reach a server" in manage("status", server.uri, status=1)


def test_a_string_arrives_as_str_and_a_file_as_bytes(served, manage, tmp_path):
    server = served('server.add_hook("process_data", lambda server, data: print(ascii(data)))')
    (tmp_path / "data").write_bytes(b"\xef\xbb\xbfa\r\n\x00")
    manage("send", "string", server.uri, "größe: 1")
    assert manage("send", "file", "data") == "sent 7 bytes\n"
    wait_until(lambda: server.program.stdout.splitlines() == [ascii("größe: 1"), ascii(b"\xef\xbb\xbfa\r\n\x00")])
    os.truncate(tmp_path / "data", 64 * 1024 * 1024 + 1)
    assert "larger than 64 MiB" in manage("send", "file", "data", status=2)


@pytest.mark.parametrize("flags", [(), ("--no-journal",)])
def test_history_of_a_live_server(served, manage, flags):
    server = served(
        """
        add(Task(fail, args=[1], note="twice", retries=1))
        server.add_task_generator(Task(abs, args=[n]) for n in range(4500))
        """,
        *flags,
    )
    server.node()
    server.until(done=4500, failed=1)
    rows = {row["id"]: row for row in json.loads(manage("history", "--json"))}
    assert sorted(rows) == list(range(1, 4502))
    assert (rows[1]["state"], rows[1]["note"], rows[1]["error"]) == ("failed", "twice", "ValueError: bad input 1")
    assert rows[1]["added"] <= rows[1]["events"][0][0] <= rows[1]["started"] <= rows[1]["ended"]
    shown = manage("history", server.uri, "--task", 1)
    assert re.search(r"1  failed .* twice\n.* an attempt on .* ended: ValueError: bad input 1\n", shown)
    assert "done" not in shown


def test_history_says_when_it_has_nothing_to_show(served, manage):
    served("add(Task(abs, args=[1]))").until(added=1)
    assert manage("history") == "No task has ended.\n"
    assert manage("history", "--failed") == "No task has failed.\n"
    assert manage("history", "--json") == "[\n]\n"
    assert "no task 1 is known to have ended" in manage("history", "--task", 1, status=2)
    assert "is a queue" in manage("history", "beanstalk:mail", status=2)
    assert "is a queue" in manage("rerun", "gearman:resize", 1, status=2)


def test_history_and_rerun_from_the_journal_of_a_finished_run(write, start, manage, tmp_path):
    body = """
        def inside():
            task, scratch = pyqs.current(), pyqs.Temporary.file()
            scratch.write_text("x")
            pyqs.Transfer.enqueue(scratch)
            return needs("x"), task.id, task.cluster.submit(abs, -5).result()
        add(Task(inside))
        for n in range(2, 12):
            add(Task(fail, args=[n]))
        add(Task(abs, args=[1]))
    """
    assert start("pyqs-server", write_definition(write, body), "-p", 0, "--execute-node", 1).wait().status == 1
    assert len(json.loads(manage("history", "--json"))) == 12
    failures = manage("history", "--failed")
    assert re.findall(r"^(\d+) failures? like task (\d+)", failures, re.MULTILINE) == [("10", "2"), ("1", "1")]

    message = manage("rerun", 7, status=1)
    assert "ValueError: bad input 7" in message
    assert "rerun.py" not in message
    with write("keys", "p half * 1000\nquit\n").open() as keys:
        assert "3500.0" in start("pyqs-manage", "rerun", 7, "--pdb", stdin=keys).wait().stdout
    (tmp_path / "x").touch()
    assert manage("rerun", 1) == "('x', 1, 5)\n"
    assert "no failed task 12" in manage("rerun", 12, status=2)


def test_the_uri_is_needed_only_when_there_is_a_choice(serve, manage, tmp_path, write):
    from pyqs.wire.keys import make_key

    assert "no server running" in manage("status", status=1)
    first = serve("--key", write("other.pem", make_key().decode()))
    assert first.uri in manage("status")
    second = serve("--unix", tmp_path / "socket")
    message = manage("pause", status=2)
    assert first.uri in message
    assert second.uri in message
    assert "give the id" in manage("process", "stop", status=2)

    first.process.send_signal(signal.SIGKILL)
    first.wait()
    assert second.uri in manage("status")
    listed = json.loads(manage("process", "list", "--json"))
    assert [(each["pid"], each["running"]) for each in listed] == [(first.pid, False), (second.pid, True)]
    assert "not one of your runs" in manage("process", "stop", first.pid, status=2)
    assert manage("process", "clear") == "cleared 1 record\n"
    assert re.search(rf"{second.pid}  server  running", manage("process"))
    assert manage("process", "stop") == f"stopped {second.pid}\n"
    second.succeed()
    assert manage("process", "--json") == "[]\n"


def test_a_record_in_another_format_is_cleared_only_once_its_process_has_gone(manage):
    path = config.directory("state", "processes", socket.gethostname()) / "1-1.json"
    with path.open("w") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        print('{"format": 99}', file=file, flush=True)
        assert manage("process", "clear") == "cleared 0 records\n"
    assert manage("process", "clear") == "cleared 1 record\n"


def test_a_detached_run_is_found_and_stopped(write, start, manage):
    write_definition(write, 'add(Task(gate, args=["a"], group="absent"))')
    write("execute.py", "from pyqs.execute import *\nserver('s', load='server.py')\nnode('n', processes=1)")
    start("pyqs-execute", "execute.py", "-p", 0, "--detach").succeed()
    pids = [record["pid"] for record in json.loads(manage("process", "--json"))]
    assert json.loads(manage("status", "--json"))["tasks"]["waiting"] == 1
    manage("process", "stop")
    wait_until(lambda: not any(map(is_alive, pids)))


def test_initialize_is_safe_to_repeat(manage, home):
    manage("initialize")
    key, hosts = home / "config" / "key.pem", home / "config" / "hosts.toml"
    assert stat.S_IMODE(key.stat().st_mode) == 0o600
    assert hosts.read_text().startswith("#")
    hosts.write_text("[mine]\n")
    before = key.read_text()
    manage("initialize")
    assert (manage("key"), hosts.read_text()) == (before, "[mine]\n")


def test_wrong_calls_name_their_cause(served, manage, write):
    served("pass")
    for args, message in [
        (["status", "localhost"], "not a server's URI"),
        (["cancel"], "say what to cancel"),
        (["cancel", "tasks", "x"], "'x' is not the id of a job"),
        (["pause", "mail"], "there is no queue 'mail'; the queues are: tasks"),
        (["pause", "3"], "takes one queue"),
        (["signal", "node-sleep"], "the signals are"),
        (["send", "file", "absent"], "cannot read absent"),
        (["history", "absent"], "no journal in absent"),
        (["history", write("notes.txt", "not a journal, but long enough\n" * 9)], "notes.txt"),
        (["jobs", "--limit", "0"], "--limit"),
    ]:
        said = manage(*args, status=2)
        assert message in said
        assert "Traceback" not in said
    assert "process_data" in manage("send", "string", "x", status=1)
