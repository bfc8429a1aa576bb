"""Names, pieces and archives that are wrong, and attempts in a bad order."""

import io
import tarfile
from functools import partial
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import pyqs
from pyqs.files import names, trees
from pyqs.files.delivery import DRAFT, Delivery
from pyqs.files.disk import Disk
from tests.files.jobs import contents, make_tree


@pytest.fixture
def attempt(received):
    """attempt(serial) begins another attempt at one task."""
    register = names.Register([], lambda event: None)
    note = partial(register.note, "task")
    return lambda serial: Delivery(Disk(), str(received), serial, register.held_by("task"), register.propose, note)


@pytest.fixture
def piece(write):
    return lambda text, path=DRAFT: trees.read_piece(list(trees.survey(str(write("source", text)), path)), (0, 0))


def test_a_piece_cannot_leave_its_folder(attempt, piece, tmp_path):
    delivery = attempt(1)
    delivery.begin(1, "out")
    for path in "../../../escaped", str(tmp_path / "escaped"):
        with pytest.raises(pyqs.Error, match="leads out"):
            delivery.write(1, piece("x", path))
    with pytest.raises(pyqs.Error, match="not a plain file name"):
        delivery.begin(2, "../escaped")
    assert not (tmp_path / "escaped").exists()


def test_a_damaged_piece_is_refused(piece):
    [(path, mode, offset, data)], checksum = piece("text")
    for part in (path, mode, offset, b"tExt"), (path, mode, 1, data):
        with pytest.raises(pyqs.Error, match="damaged"):
            trees.parts_of(([part], checksum))


def test_repeated_calls_change_nothing(attempt, piece, received):
    delivery = attempt(1)
    assert delivery.begin(1, "out") == delivery.begin(1, "out") == "out"
    for _ in range(2):
        delivery.write(1, piece("text"))
    delivery.end([1])
    assert contents(received) == {"out": b"text"}


def test_pieces_may_arrive_in_any_order(received, tmp_path):
    tree = make_tree(tmp_path / "tree")
    (tree / "deep").chmod(0o700)
    entries = list(trees.survey(str(tree), "copy"))
    for cursor in reversed(trees.plan(entries)):
        for part in trees.parts_of(trees.read_piece(entries, cursor)):
            Disk().write(str(received), part)
    assert contents(received / "copy") == contents(tree)
    assert (received / "copy/deep").stat().st_mode & 0o777 == 0o700


def test_a_later_attempt_replaces_all_that_an_earlier_one_delivered(attempt, piece, received):
    for serial, wanted in (1, ["same", "only-first"]), (2, ["only-second", "same"]):
        delivery = attempt(serial)
        for index, name in enumerate(wanted):
            assert delivery.begin(index, name) == name
            delivery.write(index, piece(str(serial)))
        delivery.end([0, 1])
    assert contents(received) == {"same": b"2", "only-second": b"2"}


def test_an_attempt_that_was_cut_off_does_not_spoil_its_successor(attempt, piece, received):
    early = attempt(1)
    early.begin(0, "out")
    late = attempt(2)
    late.begin(0, "out")
    late.write(0, piece("late"))
    early.end(None)
    late.end([0])
    assert contents(received) == {"out": b"late"}


def test_a_file_that_somebody_made_meanwhile_is_kept(attempt, piece, received):
    delivery = attempt(1)
    delivery.begin(0, "out")
    delivery.write(0, piece("the task's"))
    (received / "out").write_text("the user's")
    with pytest.raises(pyqs.Error, match="not replacing it"):
        delivery.end([0])
    assert (received / "out").read_text() == "the user's"


@given(
    st.lists(st.lists(st.sampled_from(["a", "A", "-2", ".txt", ".gz", ".tar"]), min_size=1, max_size=4).map("".join))
)
def test_no_two_names_clash_even_when_unpacked(wanted):
    register = names.Register([], lambda event: None)
    forms = [{name.lower(), names.unpacked(name).lower()} for name in map(register.propose, wanted)]
    assert len(set().union(*forms)) == sum(map(len, forms))


def archive(received, *members):
    received.mkdir()
    with tarfile.open(received / "sent.tar.gz", "w:gz") as tar:
        for name, kind, target in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, target
            tar.addfile(member, io.BytesIO())
    return partial(pyqs.Transfer.decompress, SimpleNamespace(file_directory=received), "sent.tar.gz")


@pytest.mark.parametrize(
    "member",
    [
        ("../../../escaped", tarfile.REGTYPE, ""),
        ("{}/escaped", tarfile.REGTYPE, ""),
        ("link", tarfile.SYMTYPE, "../../.."),
        ("link", tarfile.LNKTYPE, "../../../escaped"),
        ("pipe", tarfile.FIFOTYPE, ""),
    ],
)
def test_an_archive_cannot_write_outside(received, tmp_path, member):
    unpack = archive(received, (member[0].format(tmp_path), *member[1:]), ("link/escaped", tarfile.REGTYPE, ""))
    with pytest.raises(pyqs.Error, match="refused"):
        unpack()
    assert [path.name for path in tmp_path.rglob("*")] == ["received", "sent.tar.gz"]


def test_an_archive_with_loose_files_is_unpacked_into_a_folder(received):
    archive(received, ("./a", tarfile.REGTYPE, ""), ("b/c", tarfile.REGTYPE, ""))()
    assert contents(received) == {"sent": {"a": b"", "b": {"c": b""}}}


def test_a_cut_archive_unpacks_nothing(received):
    unpack = archive(received, ("a", tarfile.REGTYPE, ""))
    cut = (received / "sent.tar.gz").read_bytes()[:-4]
    (received / "sent.tar.gz").write_bytes(cut)
    with pytest.raises(pyqs.Error, match="cannot unpack"):
        unpack()
    assert contents(received) == {"sent.tar.gz": cut}
