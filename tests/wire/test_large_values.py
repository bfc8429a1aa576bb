"""Large arguments and results on real clusters, with nodes next to the server and behind a relay."""

import contextlib
import errno
import functools
import hashlib
import itertools
import os
import signal
import socket
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest

import pyqs
from pyqs.errors import NotPicklable
from pyqs.wire.address import Address
from pyqs.wire.blobs import Blob
from pyqs.wire.channel import Channel
from tests.support import is_alive, wait_until
from tests.tasks import echo
from tests.testbed.sshd import bare_python, make_sshd, sshd  # noqa: F401

MB = 1024 * 1024
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs memfd and /proc")


class Relay:
    """Stands where `ssh` would, and counts what it passes on."""

    def __init__(self, target, path):
        self.uri = Address(path=path).uri
        self.down = self.up = 0
        self.flowing = threading.Event()
        self.flowing.set()
        self.stall_after = float("inf")  # bytes down one connection, which then waits for `flowing`
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(path)
        self._listener.listen()
        threading.Thread(target=self._accept, args=[Address.parse(target).path], daemon=True).start()

    def close(self):
        self.flowing.set()
        with contextlib.suppress(OSError), self._listener:
            self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self, target):
        with contextlib.suppress(OSError):
            while True:
                near, far = self._listener.accept()[0], socket.socket(socket.AF_UNIX)
                far.connect(target)
                for ends in (near, far, "up"), (far, near, "down"):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, direction):
        passed = 0
        with contextlib.suppress(OSError), source:
            while data := source.recv(MB):
                passed += len(data)
                setattr(self, direction, getattr(self, direction) + len(data))
                if passed > self.stall_after:
                    self.flowing.wait()
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def relay(cluster):
    with (
        tempfile.TemporaryDirectory() as folder,  # pytest's paths are too long for sockets
        contextlib.closing(Relay(cluster.uri, f"{folder}/relay")) as relay,
    ):
        yield relay


NODE = "import sys; from pyqs.cli.node import main; sys.exit(main())"
NO_MEMFD = "import os; vars(os).pop('memfd_create', None); "


@pytest.fixture
def join(cluster, relay, start, tmp_path):
    """join(preamble) adds a node behind the relay, and returns an executor for them."""

    def join(preamble="", processes=2):
        environment = {**os.environ, "TMPDIR": str(tmp_path)}
        start("python", "-c", preamble + NODE, relay.uri, "-P", processes, "--group", "far", env=environment)
        return cluster.options(group="far")

    return join


@pytest.fixture(params=["near", "far", "far without memfd"])
def executor(request, cluster):
    if request.param == "near":
        return cluster
    return request.getfixturevalue("join")(NO_MEMFD if "without" in request.param else "")


def read_only(array):
    array.flags.writeable = False
    return array


def arrays_of(count):
    square = np.arange(count * count, dtype="f8").reshape(count, count)
    return [
        square,
        np.asfortranarray(square),
        square[::2, ::-3],
        square[::2, 0],
        square.reshape(count, 2, -1).transpose(1, 0, 2),
        read_only(square.copy()),
        read_only(square.T),
        np.frombuffer(square.tobytes(), "u1"),
        np.broadcast_to(square[0], (count, count)),
        square.astype(">i4"),
        read_only(square.astype("i8").astype("datetime64[ms]")),
        square.astype("i8").view([("a", "i4"), ("b", "f4")]),
        square[:, :2].astype("U9"),
        read_only(square[:, :40].astype(object)),
        np.ma.masked_greater(square, 5),
        read_only(np.array(1.5)),
        read_only(np.empty((0, 3))),
    ]


def overwrite(array):
    """Returns what it was given, having written all over it."""
    before = array.copy(order="K")
    array[...] = np.zeros((), array.dtype)
    return read_only(before)


@pytest.mark.parametrize("count", [6, 200, 600])
def test_arrays_arrive_writable_and_private(executor, count):
    for array in arrays_of(count):
        expected = array.copy()
        for future in [executor.submit(overwrite, array) for _ in range(3)]:
            result = future.result()
            assert (type(result), result.dtype, result.shape) == (type(array), array.dtype, array.shape)
            assert np.array_equal(result, expected)
            assert result.flags.writeable
            assert result.flags.aligned
            assert result.flags.fnc == array.flags.fnc or not array.flags.forc
        assert np.array_equal(array, expected)


def test_sizes_around_each_threshold_come_back_whole(executor):
    for size in [edge + step for edge in (64 * 1024, MB, 4 * MB, 8 * MB) for step in (-30, -1, 0, 1)]:
        data = os.urandom(size)
        value = [data, bytearray(data), data.hex()[:size], np.frombuffer(data, "u1")]
        result = executor.submit(echo, value).result()
        assert list(map(type, result)) == list(map(type, value))
        assert result[:3] == value[:3]
        assert result[3].tobytes() == executor.submit(echo, data).result() == data


def test_a_change_between_submits_is_seen(executor):
    array, items = np.zeros(MB // 2), [0] * 100_000
    futures = []
    for place in range(1, 13):  # between the samples, and more often than earlier versions are remembered
        array[40 * place + 101] = items[40 * place] = 1
        futures.append(executor.submit(lambda array, items: (array.sum(), sum(items)), array, items))
    assert [future.result() for future in futures] == [(count, count) for count in range(1, 13)]


def test_objects_that_arguments_share_stay_shared(cluster):
    rows = [[number] for number in range(50_000)]
    task = functools.partial(lambda a, b, c, *, d: a is b is d["rows"] and c is a[7], rows)
    assert cluster.submit(task, rows, rows[7], d={"rows": rows}).result()


def test_a_future_beside_a_long_list_is_resolved(cluster):
    first = cluster.submit(echo, 5)
    assert cluster.submit(lambda a, items, b: a + sum(items) + b[0], first, [1] * 99_999, [first]).result() == 100_009


def test_the_argument_that_cannot_be_pickled_is_named(cluster):
    with pytest.raises(NotPicklable, match="argument 2"):
        cluster.submit(max, list(range(100_000)), threading.Lock())
    assert cluster.submit(len, list(range(100_000))).result() == 100_000


SHARED = {
    "array": lambda: np.random.default_rng(1).random(MB),
    "strided array": lambda: np.random.default_rng(1).random(2 * MB)[::2],
    "bytes": lambda: os.urandom(8 * MB),
    "data frame": lambda: pd.DataFrame({"x": np.arange(40_000), "s": [f"{n:0200}" for n in range(40_000)]}),
    "long list": lambda: [f"{n:0200}" for n in range(40_000)],
}


@pytest.mark.parametrize("preamble", ["", NO_MEMFD], ids=["memfd", "files"])
@pytest.mark.parametrize("kind", SHARED)
def test_a_shared_argument_crosses_to_a_host_once(join, relay, gate, kind, preamble):
    far, value = join(preamble), SHARED[kind]()
    futures = [far.submit(lambda _, value: gate.wait(len(value)), ["x"] * n, value) for n in range(8)]
    wait_until(lambda: len({pid for pid, _ in gate.arrivals}) == 2, what="both workers to have it")
    gate.open()
    assert {future.result() for future in futures} == {len(value)}
    if sys.platform == "linux":
        for number in range(3):  # nothing waits now, so only the caches hold it
            assert far.submit(lambda _, value: len(value), 1000**number, value).result() == len(value)
    assert 7 * MB < relay.down < 10 * MB


@pytest.mark.parametrize("preamble", ["", NO_MEMFD], ids=["memfd", "files"])
def test_the_nodes_of_a_host_share_one_crossing(join, relay, gate, preamble):
    far, value = join(preamble, processes=1), os.urandom(8 * MB)
    join(preamble, processes=1)
    futures = [far.submit(lambda value: gate.wait(hashlib.sha256(value).digest()), value) for _ in range(2)]
    wait_until(lambda: len({pid for pid, _ in gate.arrivals}) == 2, what="both nodes to have it")
    gate.open()
    assert {future.result() for future in futures} == {hashlib.sha256(value).digest()}
    assert 8 * MB < relay.down < 10 * MB


def test_a_node_does_not_wait_for_one_that_has_stalled(join, relay, cluster, start, tmp_path):
    far, value = join(processes=1), os.urandom(16 * MB)
    relay.flowing.clear()
    relay.stall_after = 2 * MB
    stalled = far.submit(len, value)
    wait_until(lambda: relay.down > 2 * MB)
    with contextlib.closing(Relay(cluster.uri, Address.parse(relay.uri).path + "2")) as other:
        impatient = "from pyqs.wire import siblings; siblings._STALLED_SECONDS = 0.5; "
        environment = {**os.environ, "TMPDIR": str(tmp_path)}
        start("python", "-c", impatient + NODE, other.uri, "-P", 1, "--group", "other", env=environment)
        assert cluster.options(group="other").submit(len, value).result(30) == 16 * MB
    assert not stalled.done()


def test_results_from_behind_a_relay_come_through_it(join, relay):
    assert join().submit(np.ones, MB).result().sum() == MB
    assert relay.up > 8 * MB


def test_a_stalled_transfer_holds_up_no_other_task(join, relay):
    far = join()
    relay.flowing.clear()
    relay.stall_after = 2 * MB
    large = far.submit(len, os.urandom(16 * MB))
    wait_until(lambda: relay.down > 2 * MB)
    assert [far.submit(abs, -n).result(30) for n in range(20)] == list(range(20))
    assert not large.done()
    relay.flowing.set()
    assert large.result() == 16 * MB


@pytest.fixture
def server_relay(start, monkeypatch):
    """A relay to a server in another process, which shares no blobs with this one."""
    monkeypatch.setattr(Blob, "path", lambda _: None)  # the relay is this process too, so it passes for a neighbour
    with tempfile.TemporaryDirectory() as folder:
        server = start("pyqs-server", "--unix", f"{folder}/server", "--uri-file", f"{folder}/uri", "--execute-node", 2)
        wait_until(Path(folder, "uri").exists)
        with contextlib.closing(Relay(Address(path=f"{folder}/server").uri, f"{folder}/relay")) as relay:
            yield relay
        server.process.terminate()
        server.wait()


@pytest.fixture
def stalled_upload(server_relay):
    """A client behind the relay, and its task whose argument is stuck half-way."""
    relay = server_relay
    relay.flowing.clear()
    relay.stall_after = 2 * MB
    with pyqs.connect(relay.uri) as client:
        large = client.submit(len, os.urandom(16 * MB))
        wait_until(lambda: relay.up > 2 * MB)
        yield client, large
        relay.flowing.set()


def test_a_clients_upload_holds_up_none_of_its_small_tasks(stalled_upload, server_relay):
    client, large = stalled_upload
    more = [client.submit(len, bytes(size)) for size in (8 * MB, 100_000)]
    assert [client.submit(abs, -n).result(10) for n in range(20)] == list(range(20))
    assert sum(client.map(abs, range(1000), timeout=10)) == 499_500
    assert more[1].result(10) == 100_000
    assert not large.done()
    server_relay.flowing.set()
    assert (large.result(30), more[0].result(30)) == (16 * MB, 8 * MB)


def test_a_clients_download_holds_up_none_of_its_small_results(server_relay, monkeypatch):
    monkeypatch.setattr("pyqs.wire.blobs.adopt", lambda blob_id, path: None)  # as on another host
    server_relay.flowing.clear()
    server_relay.stall_after = 2 * MB
    with pyqs.connect(server_relay.uri) as client:
        try:
            large = client.submit(lambda: bytes(range(256)) * (MB // 8))
            wait_until(lambda: server_relay.down > 2 * MB)
            assert [client.submit(abs, -n).result(10) for n in range(20)] == list(range(20))
            assert not large.done()
        finally:
            server_relay.flowing.set()
        assert large.result(30) == bytes(range(256)) * (MB // 8)


def test_an_upload_that_breaks_starts_again_and_loses_no_task(server_relay, monkeypatch):
    call, pieces = Channel.call, itertools.count()

    def break_once(channel, method, *args):
        if method == "put_blob" and next(pieces) == 5:
            channel.interrupt()
        return call(channel, method, *args)

    monkeypatch.setattr(Channel, "call", break_once)
    values = [os.urandom(size) for size in (10, 8 * MB, 20, 3 * MB, 30)]
    with pyqs.connect(server_relay.uri) as client:
        futures = [client.submit(echo, value) for value in values]
        assert [future.result(30) for future in futures] == values


def test_a_cancellation_does_not_overtake_its_task(stalled_upload, server_relay):
    client, _ = stalled_upload
    never = client.options(group="nobody").submit(len, bytes(8 * MB))
    client._client.stop_all([(never.number, 1)], "cancel")
    assert client.submit(abs, -1).result(10) == 1
    server_relay.flowing.set()
    wait_until(never.cancelled)


def test_a_clients_shared_argument_crosses_once(server_relay):
    data = os.urandom(8 * MB)
    with pyqs.connect(server_relay.uri) as client:
        futures = [client.submit(lambda data, n: data[n], data, n) for n in range(50)]
        assert bytes(future.result() for future in futures) == data[:50]
        client.space.write(("large", bytearray(data[MB:])))
        assert client.space.take(("large", None))[1] == data[MB:]
    assert 15 * MB < server_relay.up < 17 * MB


def limit_memory(pid):
    import resource

    resource.prlimit(pid, resource.RLIMIT_AS, (psutil.Process(pid).memory_info().vms + 200 * MB, -1))


@linux_only
def test_a_server_with_no_room_fails_that_task_alone(serve, start):
    server = serve()
    start("pyqs-node", server.uri, "-P", 1)
    full = "the server could not take a value: memory is full: there is no room for a value of 268,435,456 bytes"
    with pyqs.connect(server.uri) as client:
        worker = client.submit(os.getpid).result()
        limit_memory(server.pid)
        large = bytes(256 * MB)
        for future in client.submit(bytes, len(large)), client.submit(len, large):
            with pytest.raises(pyqs.Error, match=full):
                future.result(30)
        with pytest.raises(pyqs.Error, match=full):
            client.space.write(("large", bytearray(large)))
        results = list(client.map(bytes, [1, len(large), 2], return_exceptions=True))
        assert results[::2] == [bytes(1), bytes(2)]
        assert full in str(results[1])
        assert client.submit(len, bytes(2 * MB)).result() == 2 * MB
        assert client.submit(os.getpid).result() == worker


@linux_only
def test_a_client_with_no_room_loses_that_result_alone(cluster, script):
    program = script(
        """
        import psutil, resource, sys
        import pyqs

        with pyqs.connect(sys.argv[1]) as client:
            client.submit(bytes, 2**21).result()
            resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**27, -1))
            print(client.submit(bytes, 2**28).exception())
            print(client.submit(abs, -1).result())
        """,
        cluster.uri,
    )
    assert "memory is full: there is no room for a value of 268,435,456 bytes" in program.succeed()
    assert program.stdout.endswith("\n1\n")


def test_a_full_scratch_folder_fails_that_task_alone(join, tmp_path):
    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    far = join(NO_MEMFD, processes=1)
    far.submit(lambda: setattr(os, "pwrite", refuse)).result()
    with pytest.raises(pyqs.Error, match=f"scratch folder {tmp_path}.*No space left"):
        far.submit(len, bytes(2 * MB)).result()
    assert far.submit(abs, -1).result() == 1


def test_a_limit_on_file_sizes_is_none_on_values(script):
    program = script("""
        import resource
        import pyqs

        resource.setrlimit(resource.RLIMIT_FSIZE, (2**25, 2**25))
        with pyqs.Cluster(1) as cluster:
            print(len(cluster.submit(bytes.upper, bytes(2**26)).result()))
    """)
    assert program.succeed() == f"{2**26}\n"


@linux_only
def test_full_memory_fails_that_submit_alone(script):
    program = script("""
        import psutil, resource
        import pyqs

        with pyqs.Cluster(1) as cluster:
            data = bytes(2**29)
            cluster.submit(len, data[: 2**21]).result()
            resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**28, -1))
            try:
                cluster.submit(len, data)
            except pyqs.Error as error:
                print(error)
            print(cluster.submit(abs, -1).result())
    """)
    assert program.succeed().startswith("memory is full: there is no room for a value of 536,870,912 bytes")
    assert program.stdout.endswith("\n1\n")


def segments_mapped(pid="self"):
    return {line.split()[4] for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if "memfd:pyqs " in line}


def segment_under(array):
    """The inode of the memfd in which an array lies."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
        if start <= array.ctypes.data < end and "memfd:pyqs " in line:
            return line.split()[4]
    return None


@linux_only
@pytest.mark.parametrize("transport", ["unix socket", "tcp"])
def test_neighbours_map_the_senders_memory(transport, request, serve, start):
    if transport == "tcp":
        uri = serve().uri
        start("pyqs-node", uri)
    else:
        uri = request.getfixturevalue("cluster").uri
    with pyqs.connect(uri) as client:
        assert client.submit(segment_under, np.arange(MB)).result() in segments_mapped()


@linux_only
def test_segments_are_filled_again_but_never_under_a_held_array(cluster):
    def keep(array):
        vars(sys).setdefault("kept", []).append(array)
        return array

    held = [cluster.submit(keep, np.full(MB // 2, n)).result() for n in range(4)]
    used = {cluster.submit(segment_under, np.full(MB // 2, n)).result() for n in range(10, 40)}
    for n in range(40, 60):
        assert cluster.submit(np.full, MB // 2, n).result()[-1] == n
    assert len(used) < 10
    kept = cluster.submit(lambda: [(a.min(), a.max()) for a in vars(sys).get("kept", [])]).result()
    assert set(kept) <= {(n, n) for n in range(4)}
    cluster.shutdown()
    assert [(array.min(), array.max()) for array in held] == [(n, n) for n in range(4)]


def test_thousands_of_large_values_fit_in_few_descriptors(script):
    program = script("""
        import os, resource
        import numpy as np
        import pyqs

        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        with pyqs.Cluster(2) as cluster:
            sizes = [140_000 if n % 10 == 0 else 9_000 for n in range(2000)]
            results = list(cluster.map(np.negative, (np.full(size, n) for n, size in enumerate(sizes))))
            assert all(len(a) == sizes[n] and (a == -n).all() for n, a in enumerate(results))
            assert cluster.submit(lambda arrays: sum(a[-1] for a in arrays), results).result() == -sum(range(2000))
            print(len([os.open(os.devnull, os.O_RDONLY) for _ in range(30)]))
    """)
    assert program.succeed(100) == "30\n"


def test_numpy_is_not_needed(script):
    program = script("""
        import sys
        import pyqs

        def double(data):
            return data * 2, "numpy" in sys.modules

        with pyqs.Cluster(1) as cluster:
            data, imported = cluster.submit(double, bytes(3_000_000)).result()
        print(len(data), imported, "numpy" in sys.modules)
    """)
    assert program.succeed() == "6000000 False False\n"


@linux_only
def test_nothing_is_left_after_kill_9(script, tmp_path):
    before = set(os.listdir("/dev/shm"))
    program = script(
        """
        import time
        import numpy as np
        import pyqs

        cluster = pyqs.Cluster(2)
        result = cluster.submit(np.negative, np.ones(2**20)).result()
        print("ready", flush=True)
        time.sleep(100)
        """,
        env={**os.environ, "TMPDIR": str(tmp_path)},
    )
    wait_until(lambda: program.stdout)
    family = program.family()
    assert len(segments_mapped(program.pid)) == 2
    for pid in family:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, family)))
    assert not [name for name in set(os.listdir("/dev/shm")) - before if "pyqs" in name or "psm" in name]
    assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) < MB


def test_over_ssh(sshd):  # noqa: F811
    data = os.urandom(20 * MB)
    with pyqs.Cluster(hosts=[sshd.node(processes=2)]) as cluster:
        assert list(cluster.map(lambda data, n: data[n:], [data] * 3, range(3))) == [data, data[1:], data[2:]]
