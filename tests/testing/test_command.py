"""`pyqs-server --test` and `--count`."""

import re
import signal
import subprocess

import psutil
import pytest

from tests.support import ROOT, wait_until

ENDLESS = """
    import itertools, time, pyqs

    def square(n):
        {body}
        return n * n

    def squares():
        print("drawing")
        for n in itertools.count():
            yield pyqs.Task(square, args=[n], hook=lambda server, result: print(result))

    @pyqs.define_server
    def main(server, args):
        server.add_task_generator(squares())
"""


@pytest.fixture
def endless(write, start):
    def endless(*flags, body="pass", **options):
        return start("pyqs-server", write("server.py", ENDLESS.format(body=body)), *flags, **options)

    return endless


def test_the_report_stays_off_standard_output(endless):
    run = endless("--test", 3, "--execute-node", 2, "--serve")
    assert run.succeed() == "drawing\n0\n1\n4\n"
    assert "3 done, 0 failed; stopped at the limit" in run.stderr
    assert [line.split()[0] for line in run.stderr.splitlines()[-3:]] == ["time", "call", "result"]


def test_a_failure_gives_status_1_and_the_rest_go_on(endless):
    run = endless("--test", 3, body="1 / (n - 1)").wait()
    assert (run.status, run.stdout) == (1, "drawing\n0\n4\n")
    assert "ZeroDivisionError" in run.stderr
    assert "2 done, 1 failed" in run.stderr


def test_breakpoint_stops_in_the_task_and_quit_ends_the_run(endless):
    run = endless("--test", body="breakpoint()", stdin=subprocess.PIPE)
    run.process.communicate(b"p f'n is {n}'\n!n = 7\nc\nq\n", timeout=30)
    assert "n is 0" in run.stdout
    assert "49\n" in run.stdout
    assert run.status == 130


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_it_has_no_port_or_child_and_a_signal_ends_it_inside_a_task(endless, number):
    run = endless("--test", body="print('inside'); time.sleep(600)")
    wait_until(lambda: "inside" in run.stdout)
    assert run.family() == [run.pid]
    assert not psutil.Process(run.pid).net_connections("inet")
    run.process.send_signal(number)
    assert run.wait().status == 130
    assert "0 done, 0 failed" in run.stderr


def test_count_stops_at_its_limit(endless):
    assert endless("--count", 2500).succeed().split("\n")[1:] == [
        "      2,500 from squares (not to its end)",
        "      2,500 in all, at least",
        "",
    ]


def test_an_interrupted_count_says_how_far_it_got(endless):
    run = endless("--count")
    wait_until(lambda: "drawing" in run.stdout)
    run.process.terminate()
    assert run.wait().status == 130
    assert "in all, at least" in run.stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--test", "server.py"], "put FILE first"),
        (["server.py", "--test", "0"], "1 or more"),
        (["--test"], "needs a definition"),
        (["server.py", "--test", "--count"], "not allowed with"),
        (["server.py", "--count", "--profile"], "nothing to profile"),
        (["server.py", "--test", "--profile-to", "server.py"], "cannot keep a profile"),
    ],
)
def test_wrong_calls_end_with_status_2(write, start, words, message):
    write("server.py", ENDLESS.format(body="pass"))
    run = start("pyqs-server", *words).wait()
    assert run.status == 2
    assert message in run.stderr
    assert "Traceback" not in run.stderr


def test_the_manuals_example_passes(write, start):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/testing-and-profiling.md").read_text(), re.DOTALL)[1]
    run = start("python", "-m", "pytest", "-p", "no:cacheprovider", write("test_manual.py", example), cwd=ROOT)
    assert "3 passed" in run.succeed()
