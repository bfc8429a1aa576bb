import os
import resource
import sqlite3

import pytest

import pyqs
from pyqs.journal import reading
from pyqs.wire.address import Address
from tests.support import wait_until

DEFINITION = """
    import os, random, time, pyqs

    class Job:
        def __init__(self, n):
            self.n, self.tags, self.options = n, {"a", "b", "c", "d"}, {"x": 1}

        def run(self):
            with open("ran", "a") as file:
                file.write(f"{self.n}\\n")
            while self.n == 5 and not os.path.exists("open"):
                time.sleep(0.01)
            if self.n == 2 and os.path.exists("broken"):
                raise OSError("broken")
            return self, random.random()

    @pyqs.define_server
    def main(server, args):
        def show(server, result):
            print(result[0].n, result[1], type(result[0]) is Job)

        for n in [0, 0, 1, 2, 3, 4, 5]:
            server.queue.add(pyqs.Task(Job(n), "run", hook=show))
"""


@pytest.fixture
def ran(tmp_path):
    return lambda: (tmp_path / "ran").read_text().split() if (tmp_path / "ran").exists() else []


@pytest.fixture
def run(start):
    return lambda *flags, **options: start("pyqs-server", "job.py", "-p", 0, "--execute-node", 1, *flags, **options)


@pytest.fixture
def killed(write, run, ran, tmp_path):
    """What a server printed before it was killed during its last task."""
    write("job.py", DEFINITION)
    server = run()
    wait_until(lambda: len(server.stdout.splitlines()) == 6 and "5" in ran())
    server.process.kill()
    server.wait()
    (tmp_path / "open").touch()
    (tmp_path / "ran").unlink()
    return server.stdout.splitlines()


def journals(home):
    return sorted((home / "state" / "journals").glob("*.journal"))


def test_resume_fires_every_hook_once_and_computes_only_the_rest(killed, run, ran):
    lines = run("--resume").succeed().splitlines()
    assert set(killed) < set(lines) and len(set(lines)) == len(lines) == 7
    assert ran() == ["5"]


def test_changed_code_is_named_and_force_goes_on(killed, run, ran, write):
    write("job.py", "\n\n# edited" + DEFINITION.replace("\n    ", "\n").replace("0.01", "0.02"))
    refused = run("--resume").wait()
    assert refused.status == 2 and "job.py" in refused.stderr and "--force" in refused.stderr
    run("--resume", "--force").succeed()
    assert ran() == ["5"]


def test_a_fresh_run_keeps_an_unfinished_journal_and_only_the_latest_finished_one(killed, run, home):
    (unfinished,) = journals(home)
    for _ in range(2):
        assert str(unfinished) in run().wait().stderr
    assert len(journals(home)) == 2
    assert set(killed) < set(run("--resume", "--journal", unfinished).succeed().splitlines())


def test_a_torn_last_write_is_survived(killed, run, home):
    with open(f"{journals(home)[0]}-wal", "r+b") as log:
        log.truncate(max(0, log.seek(0, os.SEEK_END) - 100))
    assert len(run("--resume").succeed().splitlines()) == 7


@pytest.mark.parametrize("damage", ["garbage", "a changed result", "a later format"])
def test_a_journal_that_cannot_be_trusted_is_refused_and_left_alone(killed, run, home, damage):
    (path,) = journals(home)
    database = sqlite3.connect(path, isolation_level=None)
    database.execute("PRAGMA user_version = 99" if "format" in damage else "UPDATE outcomes SET data = x'80054e2e'")
    database.close()
    if damage == "garbage":
        path.write_bytes(b"garbage" * 999)
    before = path.read_bytes()
    server = run("--resume").wait()
    assert server.status == 2 and str(path) in server.stderr and "Traceback" not in server.stderr
    assert path.read_bytes() == before


def test_a_full_disk_stops_the_run_with_a_message(write, run):
    write(
        "job.py",
        """
        import os, pyqs
        @pyqs.define_server
        def main(server, args):
            server.add_task_generator(pyqs.Task(os.urandom, args=[9000]) for _ in range(300))
        """,
    )
    full = run(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, 1_000_000))).wait()
    assert full.status == 1 and "cannot write the journal" in full.stderr and "Traceback" not in full.stderr
    assert run("--resume").wait().status == 0


def test_failed_tasks_are_kept_and_run_again(write, run, ran, tmp_path, home):
    write("job.py", DEFINITION), write("open", ""), write("broken", "")
    assert run().wait().status == 1
    (failed,) = [row for row in reading.history(journals(home)[0]) if row["state"] == "failed"]
    assert (failed["id"], failed["error"]) == (4, "OSError: broken")
    for name in "broken", "ran":
        (tmp_path / name).unlink()
    assert len(run("--resume").succeed().splitlines()) == 7
    assert ran() == ["2"]


def test_two_servers_never_share_a_journal(write, run, ran):
    write("job.py", DEFINITION)
    run()
    wait_until(lambda: "5" in ran())
    second = run("--resume").wait()
    assert second.status == 2 and "in use by another server" in second.stderr


def test_a_node_that_outlives_the_server_hands_in_its_work(write, serve, start, ran):
    write("job.py", DEFINITION)
    first = serve("job.py")
    node = start("pyqs-node", first.uri)
    wait_until(lambda: len(first.stdout.splitlines()) == 6 and "5" in ran())
    first.process.kill()
    first.wait()
    write("open", "")
    second = serve("job.py", "--resume", "-p", Address.parse(first.uri).port)
    assert len(second.succeed().splitlines()) == 7
    assert len(ran()) == 7 and node.wait().status == 0


def test_a_cluster_resumes_and_notices_what_has_changed(script, ran):
    source = """
        import pyqs
        SCALE = {}
        def work(n):
            open("ran", "a").write(f"{{n}}\\n")
            return n * SCALE {}
        with pyqs.Cluster(1, journal="kept") as cluster:
            print(sum(cluster.map(work, range(3))), cluster.submit(work, cluster.submit(work, 7)).result())
    """
    for scale, edit, printed, runs in (
        (1, "", "3 7", 5),
        (1, "#", "3 7", 5),
        (2, "", "6 28", 10),
        (2, "+ 1", "9 31", 15),
    ):
        assert script(source.format(scale, edit)).succeed() == printed + "\n"
        assert len(ran()) == runs


def test_large_results_are_journalled(tmp_path):
    results = []
    for _ in range(2):
        with pyqs.Cluster(1, journal=tmp_path) as cluster:
            results.append(cluster.submit(os.urandom, 3_000_000).result())
    assert results[0] == results[1]


SCALED = """
    import os, pyqs

    def prepare(factor):
        global FACTOR
        FACTOR = factor

    def scale(name):
        return FACTOR * int(open(name).read())

    @pyqs.define_server
    def main(server, args):
        server.queue.add(pyqs.Task(scale, args=["input"], hook=lambda server, result: print(result)))
        server.set_initialization_task(pyqs.Task(prepare, args=[int(os.environ["FACTOR"])]))
"""


def test_other_initialization_is_refused(write, run, monkeypatch):
    write("job.py", SCALED), write("input", "7")
    monkeypatch.setenv("FACTOR", "1")
    assert run().succeed() == run("--resume").succeed() == "7\n"
    monkeypatch.setenv("FACTOR", "2")
    refused = run("--resume").wait()
    assert (refused.status, refused.stdout) == (2, "") and "initialization tasks" in refused.stderr
    assert run("--resume", "--force").succeed() == "7\n"


def test_a_cluster_with_another_initializer_computes_again(script):
    source = """
        import os, pyqs
        with pyqs.Cluster(1, journal="kept", initializer=os.umask, initargs=[{}]) as cluster:
            print(cluster.submit(os.umask, 0).result())
    """
    assert [script(source.format(mask)).succeed() for mask in (1, 2)] == ["1\n", "2\n"]


def test_a_run_in_another_directory_is_not_resumed_unasked(write, start, monkeypatch):
    monkeypatch.setenv("FACTOR", "1")
    command = "pyqs-server", write("job.py", SCALED), "-p", 0, "--execute-node", 1, "--resume"
    here, there = write("a/input", "1").parent, write("b/input", "2").parent
    assert start(*command, cwd=here).succeed() == "1\n"
    refused = start(*command, cwd=there).wait()
    assert refused.status == 2 and str(here) in refused.stderr
    assert start(*command, "--force", cwd=there).succeed() == "1\n"


def test_the_journal_of_another_definition_is_refused(killed, write, start, home):
    other = write("other/job.py", DEFINITION)
    refused = start("pyqs-server", other, "-p", 0, "--resume", "--journal", journals(home)[0]).wait()
    assert refused.status == 2 and "definition and arguments" in refused.stderr


def test_a_start_that_fails_hides_no_journal(killed, run, ran, write):
    write("job.py", DEFINITION + "        1 / 0")
    assert run().wait().status == 2
    write("job.py", DEFINITION)
    run("--resume").succeed()
    assert ran() == ["5"]


def test_a_failure_stands_until_its_task_has_run_again(write, run, serve, start, tmp_path, home):
    def failed():
        return [row["id"] for row in reading.history(journals(home)[0]) if row["state"] == "failed"]

    write("job.py", DEFINITION), write("open", ""), write("broken", "")
    assert run().wait().status == 1
    without_nodes = serve("job.py", "--resume")
    wait_until(lambda: len(without_nodes.stdout.splitlines()) == 6)
    without_nodes.process.terminate()
    assert without_nodes.wait().status == 143 and "before the run had finished" in without_nodes.stderr
    assert failed() == [4]

    server = serve("job.py", "--resume", "--serve", "--execute-node", 1)
    wait_until(lambda: "broken" in server.stderr)
    assert "OSError: broken" in start("pyqs-manage", "rerun", 4).wait().stderr
    (tmp_path / "broken").unlink()
    start("pyqs-manage", "retry", 4).succeed()
    wait_until(lambda: len(server.stdout.splitlines()) == 7)
    server.process.terminate()
    assert server.wait().status == 0 and failed() == []
