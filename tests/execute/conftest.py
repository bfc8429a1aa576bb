import re
import textwrap

import pytest

from tests.support import wait_until
from tests.testbed.slurm import slurm, slurm_cluster  # noqa: F401
from tests.testbed.sshd import bare_python, make_sshd, sshd  # noqa: F401

DEFINITION = """
import os, time
import pyqs

@pyqs.option_parser
def options(parser):
    parser.add_argument("--count", type=int, default=3, help="how many squares")
    parser.add_argument("--gated", action="store_true")

def square(n, gate):
    print("computing", n)
    while gate and n == 2 and not os.path.exists(gate):
        time.sleep(0.01)
    return n * n, os.environ.get("WHO")

@pyqs.define_server
def main(server, args):
    gate = args.gated and os.environ.get("GATE", os.path.abspath("gate"))
    for n in range(args.count):
        server.queue.add(pyqs.Task(square, args=[n, gate], hook=lambda server, result: print("result", *result)))
"""


def results(text):
    return sorted(re.findall(r"^result (.*?)\r?$", text, re.MULTILINE))


@pytest.fixture
def execute(write, start):
    """execute(text, *flags) runs an execute file in lab/, beside the definition squares.py."""
    write("lab/squares.py", DEFINITION)

    def execute(text, *flags, **options):
        file = write("lab/execute.py", f"from pyqs.execute import *\ndefault(port=0)\n{textwrap.dedent(text)}")
        return start("pyqs-execute", file, *flags, **options)

    return execute


@pytest.fixture
def stuck(execute):
    """Like `execute`, but returns when two results are in and the third waits for a file named gate."""

    def stuck(text, *flags, **options):
        run = execute(text, *flags, "--", "--gated", **options)
        wait_until(lambda: run.status is not None or ("computing 2" in run.stdout and "result 1" in run.stdout))
        assert run.status is None, run.stderr
        return run

    return stuck


@pytest.fixture
def log(tmp_path):
    """log(name) is the text of that file among the logs of the last run."""
    return lambda name: max(tmp_path.glob(f"pyqs_execute_log/*/{name}"), key=lambda p: p.stat().st_mtime).read_text()
