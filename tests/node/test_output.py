import ctypes
import logging
import os
import re

import pyqs
from tests.support import wait_until
from tests.tasks import segfault

HOST = os.uname().nodename


def test_each_line_names_its_task(capsys):
    with pyqs.Cluster(2) as cluster:
        list(cluster.map(print, range(200)))
    assert sorted(capsys.readouterr().out.splitlines()) == sorted(
        f"[task {n + 1}: print on {HOST}] {n}" for n in range(200)
    )


def test_output_comes_while_the_task_runs_and_from_c_code(cluster, gate, capsys):
    def work():
        ctypes.CDLL(None).printf(b"from C\n")
        os.system("echo from a child")
        gate.hold_the_gil()

    cluster.submit(work)
    seen = []
    wait_until(lambda: seen.append(capsys.readouterr().out) or "from a child" in "".join(seen))
    assert "".join(seen) == f"[task 1 on {HOST}] from C\n[task 1 on {HOST}] from a child\n"


def test_last_words_survive_a_crash(capsys):
    def work():
        print("last words", end="")
        segfault()

    with pyqs.Cluster(1, label_output=False) as cluster:
        cluster.submit(work)
    out, err = capsys.readouterr()
    assert out == "last words" * 3
    assert "in segfault" in err


def test_log_records_obey_the_callers_set_up(caplog):
    def work():
        logging.getLogger("loud").info("%d results", 3)
        logging.getLogger("quiet").info("not wanted")

    with pyqs.Cluster(1) as cluster:
        caplog.set_level(logging.INFO, "loud")
        cluster.submit(work)
    assert [(r.name, r.getMessage(), r.funcName, r.task) for r in caplog.records] == [("loud", "3 results", "work", 1)]


def test_a_flood_is_cut_and_says_so(capsys):
    with pyqs.Cluster(1) as cluster:
        cluster.submit(os.system, "yes 0123456789012345678901234567890123456789 | head -c 60000000").result()
    out, err = capsys.readouterr()
    assert len(re.sub(r"\[task.*?\] ", "", out)) < 30_000_000
    assert "too much output" in err


def test_with_no_logging_set_up_a_warning_names_its_task(script):
    program = script("""
        import logging, pyqs
        def work():
            logging.getLogger("model").warning("did not converge")
        with pyqs.Cluster(1) as cluster:
            cluster.submit(work).result()
    """)
    assert program.succeed() == ""
    assert program.stderr.startswith("[task 1: work on ") and program.stderr.endswith("] did not converge\n")
