"""Files over SSH, beside scp through the same private server on loopback.

python profiles/files.py [MEGABYTES]
"""

import filecmp
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import check, median_of, table, timed

import pyqs

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.testbed.sshd import Sshd, make_bare_python

ROUNDS = 3
SMALL_FILES = 1000


def same(original, copy):
    if original.is_file():
        return filecmp.cmp(original, copy, shallow=False)
    names = os.listdir(original)
    return len(filecmp.cmpfiles(original, copy, names, shallow=False)[0]) == len(names)


def seconds_for(copy, source):
    """`copy(source)` returns where the copy is."""

    def once():
        for file in [source] if source.is_file() else source.iterdir():
            file.touch()  # so that no node has it already
        seconds, arrived = timed(lambda: copy(source))
        check(same(source, arrived), f"the copy of {source.name}")
        shutil.rmtree(arrived) if arrived.is_dir() else arrived.unlink()
        return seconds

    return median_of(ROUNDS, once)


def compare(folder, sshd, cluster, sources):
    target = folder / "by-scp"

    def scp(*places):
        # The test server offers no SFTP, and scp's own protocol is the faster of its two.
        subprocess.run(["scp", "-O", "-qr", "-F", sshd.config, *places], check=True)
        return target

    ways = {
        "to the server": (
            lambda source: cluster.file_directory / cluster.submit(pyqs.Transfer.enqueue, source).result(),
            lambda source: scp(f"testbed:{source}", target),
        ),
        "to a node": (
            lambda source: cluster.submit(lambda files: files.paths[0], pyqs.FileList(source)).result(),
            lambda source: scp(source, f"testbed:{target}"),
        ),
    }
    cluster.submit(int).result()
    login = median_of(ROUNDS, lambda: timed(lambda: scp(__file__, f"testbed:{target}").unlink())[0])
    for what, source in sources.items():
        for way, copiers in ways.items():
            ours, theirs = (seconds_for(copy, source) for copy in copiers)
            yield f"{what} {way}", ours, theirs, f"{theirs / ours:.0%}", f"{(theirs - login) / ours:.0%}"


def main(megabytes=1000):
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        os.environ["PYQS_HOME"] = str(folder / "home")
        large, small = folder / "large", folder / "small"
        with large.open("wb") as file:
            file.writelines(os.urandom(1_000_000) for _ in range(megabytes))
        small.mkdir()
        for number in range(SMALL_FILES):
            (small / str(number)).write_bytes(os.urandom(4000))
        sources = {f"{megabytes} MB": large, f"{SMALL_FILES} files of 4 kB": small}
        with (
            Sshd(make_bare_python(folder / "bare")) as sshd,
            pyqs.Cluster(hosts=sshd.node(processes=1), file_directory=folder / "received") as cluster,
        ):
            rows = list(compare(folder, sshd, cluster, sources))
    print(table(["", "pyqs, s", "scp, s", "share of scp's speed", "the same, not counting its login"], rows))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
