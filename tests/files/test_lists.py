import copy
import os

import pytest

import pyqs
from pyqs.errors import UsageError
from pyqs.files import trees
from tests.files.jobs import contents, make_tree
from tests.support import wait_until


def read(files):
    return [contents(path) for path in files.paths]


def test_a_task_gets_copies_in_order_and_neighbours_stay_together(cluster, write, tmp_path):
    originals = [write("b/data", "b"), make_tree(tmp_path / "tree"), write("a/data", "a"), write("b/index", "i")]
    files = pyqs.FileList(*originals)
    assert files.paths == originals
    assert cluster.submit(read, files).result() == read(files)
    copies = cluster.submit(lambda: files.paths).result()
    assert [each.name for each in copies] == ["data", "tree", "data", "index"]
    assert copies[0].parent == copies[3].parent != originals[0].parent
    assert cluster.submit(read, pyqs.FileList()).result() == []


def test_the_workers_of_a_node_fetch_it_once(cluster, tmp_path, monkeypatch):
    cursors, read_piece = [], trees.read_piece
    monkeypatch.setattr(trees, "read_piece", lambda entries, at: cursors.append(at) or read_piece(entries, at))
    files = pyqs.FileList(make_tree(tmp_path / "tree"))
    futures = [cluster.submit(lambda: files.paths[0]) for _ in range(40)]
    paths = [future.result() for future in futures]
    assert len(set(paths)) == 1
    assert cursors.count((0, 0)) == 1


def test_the_nodes_of_a_host_fetch_it_once_and_need_not_outlive_each_other(cluster, start, gate, tmp_path, monkeypatch):
    cursors, read_piece = [], trees.read_piece
    monkeypatch.setattr(trees, "read_piece", lambda entries, at: cursors.append(at) or read_piece(entries, at))
    files, scratch = pyqs.FileList(make_tree(tmp_path / "tree")), tmp_path / "scratch"
    scratch.mkdir()
    environment = {**os.environ, "TMPDIR": str(scratch)}
    nodes = {name: start("pyqs-node", cluster.uri, "-P", 1, "--group", name, env=environment) for name in "ab"}
    futures = [cluster.options(group=name).submit(lambda: gate.wait(0) or read(files)) for name in nodes]
    wait_until(lambda: len(gate.arrivals) == 2)
    gate.open()
    assert [future.result() for future in futures] == [read(files)] * 2
    nodes["a"].process.terminate()
    nodes["a"].wait()
    assert cluster.options(group="b").submit(read, files).result() == read(files)
    assert cursors.count((0, 0)) == 1
    nodes["b"].process.terminate()
    nodes["b"].wait()
    assert not os.listdir(scratch)


def test_a_copy_of_a_list_sees_changes_too(cluster, write):
    files = copy.deepcopy(copy.copy(pyqs.FileList(write("data", "old"))))
    write("data", "newer")
    assert cluster.submit(read, files).result() == [b"newer"]


def test_a_change_between_submits_is_seen(cluster, write):
    files = pyqs.FileList(write("data", "old"))
    assert cluster.submit(read, files).result() == [b"old"]
    write("data", "newer")
    assert cluster.submit(read, files).result() == [b"newer"]


def test_a_change_after_the_submit_is_an_error_not_another_input(cluster, write):
    def spoil_and_read(files, original):
        original.write_text("newer")
        return read(files)

    path = write("data", "old")
    with pytest.raises(pyqs.Error, match="data changed before all of it was sent"):
        cluster.submit(spoil_and_read, pyqs.FileList(path), path).result()


def test_what_a_task_does_to_its_copy_later_tasks_do_not_see(cluster, write):
    files = pyqs.FileList(write("data", "original"))
    cluster.submit(lambda: files.paths[0].unlink()).result()
    assert cluster.submit(read, files).result() == [b"original"]


def test_old_copies_go_but_not_those_in_use(write):
    def keep_few_and_hold(files):
        from pyqs.files import copies

        copies._COPIES_KEPT = 3
        os.environ["HELD"] = str(files.paths[0])

    with pyqs.Cluster(1, initializer=keep_few_and_hold, initargs=[pyqs.FileList(write("held", "x"))]) as cluster:
        lists = [pyqs.FileList(write(f"data{number}", "x")) for number in range(6)]
        copies = list(cluster.map(lambda files: files.paths[0], lists))
        assert [each.exists() for each in copies] == [False] * 4 + [True] * 2
        assert cluster.submit(lambda: contents(os.environ["HELD"])).result() == b"x"


def test_mistakes_are_explained(serve, write, tmp_path):
    with pytest.raises(UsageError, match="absent: No such file"):
        pyqs.FileList(tmp_path / "absent")
    with pytest.raises(UsageError, match=r"FileList\(\*paths\)"):
        pyqs.FileList([tmp_path])
    server = serve("--execute-node", 1)
    with pyqs.connect(server.uri) as client, pytest.raises(UsageError, match="in the server's process"):
        client.submit(read, pyqs.FileList(write("data", "x"))).result()
    server.process.terminate()
    server.wait()


def test_a_client_is_refused_at_submit(cluster, script):
    program = script(
        """
        import sys
        import pyqs

        files = pyqs.FileList(__file__)
        with pyqs.connect(sys.argv[1]) as client:
            for send in (
                lambda: client.submit(repr, files),
                lambda: client.submit(lambda: files.paths),
                lambda: client.map(repr, [files]),
            ):
                try:
                    send()
                except pyqs.Error as error:
                    print(error)
        """,
        cluster.uri,
    )
    assert program.succeed().count("a FileList must be made in the server's process") == 3
