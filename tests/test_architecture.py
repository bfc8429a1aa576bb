"""docs/architecture.md names files that exist, and every remote call."""

import re

from tests.support import ROOT

PACKAGE = ROOT / "pyqs"
PAGE = (ROOT / "docs" / "architecture.md").read_text()
NAMES = set(re.findall(r"`([\w/.]+)`", PAGE)) - {"pyqs/"}


def test_the_files_exist():
    assert [name for name in NAMES if name.endswith((".py", "/")) and not list(PACKAGE.rglob(name))] == []


def test_every_remote_call_is_listed():
    as_a_whole = re.findall(r"`(\S+)`", " ".join(re.findall(r"those of (.*)", PAGE)))
    elsewhere = {*as_a_whole, "files/depot.py"}  # the depot is reached through `files/desk.py`
    for path in PACKAGE.rglob("*.py"):
        if str(path.relative_to(PACKAGE)) not in elsewhere:
            offers = " ".join(re.findall(r"methods\.offer\((.*)\)", path.read_text()))
            assert set(re.findall(r"self\.(\w+)", offers)) <= NAMES, path
