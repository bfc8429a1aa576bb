import contextlib
import errno
import itertools
import os
import shutil
import signal
import stat
import subprocess
import sys
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import pyqs
from pyqs.errors import UsageError
from pyqs.files import trees
from tests.files.jobs import contents, make_tree, send_text, send_then
from tests.support import ROOT, wait_until


@pytest.mark.parametrize("compress", [False, True])
def test_a_folder_arrives_as_it_was(cluster, received, tmp_path, compress):
    tree = make_tree(tmp_path / "tree")
    name = cluster.submit(pyqs.Transfer.enqueue, tree, compress).result()
    assert name == ("tree.tar.gz" if compress else "tree")
    assert pyqs.Transfer.decompress(cluster, name) == received / "tree"
    assert contents(received) == {"tree": contents(tree)}
    assert not (received / "tree" / "link").is_symlink()
    assert stat.S_IMODE((received / "tree" / "nothing").stat().st_mode) == 0o600
    assert os.access(next(received.glob("tree/*.sh")), os.X_OK)


@pytest.mark.parametrize("name", ["a.txt", "a.tar", "a.gz", "a.tar.gz", ".gz", "-a b"])
def test_a_compressed_file_comes_back_under_its_name(cluster, received, name):
    sent = cluster.submit(send_text, "text", "other", compress=True, rename=name).result()
    for _ in range(2):  # as when a resumed run calls the hook again
        assert pyqs.Transfer.decompress(cluster, sent) == received / name
    assert contents(received) == {name: b"text"}


def test_the_default_directory_is_made_only_when_a_file_arrives(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pyqs.Cluster(1) as cluster:
        assert cluster.submit(abs, -1).result() == 1
        assert not os.listdir()
        cluster.submit(send_text, "x").result()
    assert contents(tmp_path) == {"pyqs_files": {"out.txt": b"x"}}


def test_tasks_and_clusters_that_send_one_name_lose_nothing(cluster, received):
    received.mkdir()
    (received / "out.txt").write_text("from an earlier run")
    texts = [str(number) for number in range(60)]
    with pyqs.Cluster(1, file_directory=received) as other:
        theirs = other.map(send_text, texts[30:])
        names = [*cluster.map(send_text, texts[:30]), *theirs]
    expected = {name: text.encode() for name, text in zip(names, texts, strict=True)}
    assert len(expected) == 60
    assert contents(received) == expected | {"out.txt": b"from an earlier run"}


def test_a_name_is_not_used_again_once_it_has_been_moved_or_would_be_unpacked_over(cluster, received):
    assert cluster.submit(send_text, "a").result() == "out.txt"
    (received / "out.txt").unlink()
    assert cluster.submit(send_text, "b", compress=True).result() == "out-2.txt.gz"
    assert cluster.submit(send_text, "c").result() == "out-3.txt"


def test_one_task_may_send_one_path_many_times_and_from_threads(cluster, received):
    def task():
        path = pyqs.Temporary.file("step")
        for text in "ab":
            path.write_text(text)
            pyqs.Transfer.enqueue(path)
        with ThreadPoolExecutor(4) as threads:
            return list(threads.map(send_text, "12345678"))

    names = cluster.submit(task).result()
    assert contents(received) == {"step": b"a", "step-2": b"b"} | {n: b"%d" % i for i, n in enumerate(names, 1)}


@pytest.mark.parametrize("trouble", ["raise", "crash", "unpicklable"])
def test_a_retried_task_leaves_no_duplicate(cluster, received, tmp_path, trouble):
    assert cluster.options(retries=1).submit(send_then, trouble, tmp_path / "marker").result() == "out.txt"
    assert contents(received) == {"out.txt": b"second"}


def test_nothing_appears_before_the_task_has_succeeded(cluster, received, tmp_path):
    def task():
        send_text("x")
        (tmp_path / "sent").touch()
        wait_until((tmp_path / "go").exists)
        raise ValueError

    future = cluster.submit(task)
    wait_until((tmp_path / "sent").exists)
    assert not list(received.glob("[!.]*"))
    (tmp_path / "go").touch()
    assert isinstance(future.exception(), ValueError)
    assert contents(received) == {}


def test_a_task_that_dies_for_good_leaves_nothing(run_definition, tmp_path):
    server = run_definition("""
        import os, time, pyqs

        def die():
            pyqs.Transfer.enqueue(__file__)
            os._exit(9)

        def wait_for_tidiness(server, error):
            while os.listdir(server.file_directory):
                time.sleep(0.01)
            print(type(error).__name__)

        @pyqs.define_server
        def main(server, args):
            server.queue.add(pyqs.Task(die, on_error=wait_for_tidiness))
    """)
    assert server.succeed(30) == "WorkerCrashed\n"


@pytest.mark.parametrize("rename", ["../x", "/x", "a/b", "..", "", "a\0", ".pyqs-x", "x" * 300])
def test_a_name_that_is_not_plain_is_refused(cluster, received, rename):
    with pytest.raises(UsageError):
        cluster.submit(send_text, "x", rename=rename).result()
    assert not received.exists()


def test_what_cannot_be_sent_is_named(cluster, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").mkdir()
    (tmp_path / "loop" / "again").symlink_to(".")
    for name, reason in ("absent", "No such file"), ("pipe", "neither a file"), ("loop", "link to a folder"):
        with pytest.raises(UsageError, match=f"cannot send .*{name}.*{reason}"):
            cluster.submit(pyqs.Transfer.enqueue, tmp_path / name).result()
    with pytest.raises(UsageError, match="only inside a task"):
        pyqs.Transfer.enqueue(__file__)


def test_a_disk_that_refuses_is_named_and_keeps_no_part(script, tmp_path):
    (tmp_path / "large").write_bytes(bytes(3_000_000))
    output = script("""
        import resource, pyqs

        def forgiving():
            try:
                pyqs.Transfer.enqueue("large")
            except pyqs.Error as error:
                return error, pyqs.Transfer.enqueue("script.py")

        with pyqs.Cluster(1) as cluster:
            resource.setrlimit(resource.RLIMIT_FSIZE, (2_500_000, 2_500_000))
            print(*cluster.submit(forgiving).result())
    """).succeed()
    assert f"cannot write in {tmp_path}/pyqs_files on " in output
    assert "File too large" in output
    assert os.listdir(tmp_path / "pyqs_files") == ["script.py"]


def test_memory_does_not_grow_with_the_file(script, tmp_path):
    with (tmp_path / "large").open("wb") as file:
        file.truncate(200_000_000)
    output = script("""
        import psutil, threading, pyqs

        def there_and_back(files):
            return pyqs.Transfer.enqueue(files.paths[0])

        with pyqs.Cluster(1) as cluster:
            future, me, most = cluster.submit(there_and_back, pyqs.FileList("large")), psutil.Process(), 0
            while not future.done():
                most = max(most, *(process.memory_info().rss for process in [me, *me.children(recursive=True)]))
                threading.Event().wait(0.02)
            print(future.result(), most)
    """).succeed()
    assert (tmp_path / "pyqs_files" / output.split()[0]).stat().st_size == 200_000_000
    assert int(output.split()[1]) < 100_000_000
    shutil.rmtree(tmp_path / "pyqs_files")


def test_a_command_task_sends_its_files_before_its_hook(run_definition, received):
    server = run_definition(
        """
        import pyqs

        @pyqs.define_server(file_directory="overruled")
        def main(server, args):
            hook = lambda server, result: print((server.file_directory / "made").read_text(), end="")
            server.queue.add(pyqs.CommandTask("echo hello > made", transfer="made", hook=hook))
        """,
        *("--file-directory", received),
    )
    assert server.succeed() == "hello\n"
    assert contents(received) == {"made": b"hello\n"}


def test_a_command_tasks_hook_learns_the_names_of_its_files(run_definition):
    server = run_definition(
        """
        import pyqs

        @pyqs.define_server()
        def main(server, args):
            def show(server, result):
                (name,) = result.transferred
                print(result.stdout.strip(), (server.file_directory / name).read_text(), end="")

            for word in "ab":
                command = f"mkdir {word}; echo {word} | tee {word}/out"
                server.queue.add(pyqs.CommandTask(command, transfer=f"{word}/out", hook=show))
        """
    )
    assert sorted(server.succeed().splitlines()) == ["a a", "b b"]


def test_arguments_of_the_wrong_kind_are_explained(cluster, received):
    with pytest.raises(UsageError, match="one path, not a list"):
        cluster.submit(pyqs.Transfer.enqueue, ["a", "b"]).result()
    with pytest.raises(UsageError, match="server or a Cluster, not a str"):
        pyqs.Transfer.decompress(str(received), "a.gz")


def test_a_resumed_run_leaves_no_duplicate_and_identical_calls_lose_nothing(run_definition, tmp_path):
    text = """
        import os, time, pyqs
        from pyqs.client.scope import get_scope

        def stall(succeeded=None):
            if not os.path.exists("resumed"):
                open(f"stalled-{os.getpid()}", "w").close()
                time.sleep(60)

        def send(name):
            if name == "appeared":
                get_scope("").on_end.append(stall)  # as if the crash came between the file and the result
            path = pyqs.Temporary.file(name)
            path.write_text(str(os.path.exists("resumed")))
            pyqs.Transfer.enqueue(path)
            if name == "unfinished":
                stall()

        @pyqs.define_server
        def main(server, args):
            def tasks():
                yield pyqs.Task(send, args=["twin"])
                yield pyqs.WAIT
                yield from (pyqs.Task(send, args=[name]) for name in ("appeared", "unfinished"))
                yield pyqs.WAIT
                yield pyqs.Task(send, args=["twin"])

            server.add_task_generator(tasks())
    """
    server = run_definition(text)
    wait_until(lambda: len(list(tmp_path.glob("stalled-*"))) == 2)
    for pid in server.family():
        with contextlib.suppress(ProcessLookupError):  # it has followed its parent
            os.kill(pid, signal.SIGKILL)
    server.wait()
    (tmp_path / "resumed").touch()
    run_definition(text, "--resume").succeed()
    expected = {"twin": b"False", "twin-2": b"True", "appeared": b"True", "unfinished": b"True"}
    assert contents(tmp_path / "pyqs_files") == expected


def test_files_go_both_ways_over_ssh_although_the_connection_breaks(sshd, received, tmp_path):
    def task(files, folder):
        first = pyqs.Transfer.enqueue(files.paths[0])
        (folder / "sent").touch()
        while not (folder / "go").exists():
            time.sleep(0.01)
        return first, pyqs.Transfer.enqueue(files.paths[0], compress=True)

    tree = make_tree(tmp_path / "tree")
    with pyqs.Cluster(hosts=sshd.node(processes=1), file_directory=received) as cluster:
        future = cluster.submit(task, pyqs.FileList(tree), tmp_path)
        wait_until(lambda: (tmp_path / "sent").exists() or future.done())
        sshd.drop_connections()
        (tmp_path / "go").touch()
        assert future.result() == ("tree", "tree-2.tar.gz")
        pyqs.Transfer.decompress(cluster, "tree-2.tar.gz")
    assert contents(received) == {"tree": contents(tree), "tree-2": contents(tree)}


@pytest.mark.parametrize("step", ["read_piece", "parts_of"])
def test_a_break_in_the_middle_of_a_large_file_costs_nothing(sshd, received, tmp_path, monkeypatch, step):
    calls, original = itertools.count(1), getattr(trees, step)

    def break_at_the_seventh(*args):
        if next(calls) == 7:
            sshd.drop_connections()
        return original(*args)

    monkeypatch.setattr(trees, step, break_at_the_seventh)
    (tmp_path / "large").write_bytes(data := os.urandom(20_000_000))
    files = pyqs.FileList(tmp_path / "large")
    with pyqs.Cluster(hosts=sshd.node(processes=1), file_directory=received) as cluster:
        cluster.submit(lambda: pyqs.Transfer.enqueue(files.paths[0])).result()
    assert next(calls) > 20
    assert os.listdir(received) == ["large"]
    assert zlib.crc32(contents(received / "large")) == zlib.crc32(data)


def test_files_travel_in_a_test_run(start, tmp_path):
    assert "Received tables/up.tsv" in start("pyqs-server", ROOT / "examples/transfer/server.py", "--test").succeed()


@pytest.mark.parametrize("ending", ["return", "raise", "crash", "timeout"])
def test_temporary_files_go_however_the_task_ends(cluster, tmp_path, ending):
    def task():
        folder, file = pyqs.Temporary.directory(), pyqs.Temporary.file("a.txt")
        assert file.name == "a.txt"
        assert not file.exists()
        file.touch()
        (folder / "link").symlink_to(tmp_path)
        (tmp_path / "paths").write_text(f"{folder}\n{file}")
        {"return": int, "raise": sys.exit, "crash": lambda: os._exit(1), "timeout": signal.pause}[ending]()

    future = cluster.options(timeout=1 if ending == "timeout" else None).submit(task)
    assert (future.exception() is None) == (ending == "return")
    paths = [Path(line) for line in (tmp_path / "paths").read_text().splitlines()]
    wait_until(lambda: not any(path.parent.exists() for path in paths), timeout=5)
    assert (tmp_path / "paths").exists()


def test_a_task_that_moves_into_a_temporary_folder_does_not_strand_its_worker(received):
    def move_in():
        before = os.getcwd()
        for _ in range(2):
            os.chdir(pyqs.Temporary.directory())
        open("out", "w").close()
        return before, pyqs.Transfer.enqueue("out")

    with pyqs.Cluster(1, file_directory=received) as cluster:
        assert [cluster.submit(move_in).result() for _ in range(2)] == [(os.getcwd(), "out"), (os.getcwd(), "out-2")]


def test_a_task_that_runs_out_of_space_is_told_where_its_temporary_files_are(cluster):
    def fill():
        pyqs.Temporary.file(), pyqs.Temporary.file()
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (note,) = cluster.submit(fill).exception().__notes__
    assert "Temporary files are in /" in note


def test_the_example(start, tmp_path):
    server = start("pyqs-server", ROOT / "examples/transfer/server.py", "--port", 0, "--execute-node", 1)
    assert server.succeed() == "10 words, 7 different\nReceived tables/down.tsv\nReceived tables/up.tsv\n"
    assert (tmp_path / "received/tables/up.tsv").read_text().startswith("the\t2\n")


def test_starting_a_server_imports_little_of_this():
    code = "import sys, pyqs.files.desk; print(*(name for name in sys.modules if name.startswith('pyqs.files.')))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "pyqs.files.desk\n"
