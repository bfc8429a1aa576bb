"""The user's own modules, as they were when this process imported them.

The unit that travels is a top-level module, or a whole package's `.py` files.
"""

import glob
import importlib.util
import marshal
import operator
import os
import re
import sys
import threading
from collections.abc import Iterable
from importlib.machinery import ModuleSpec
from typing import NamedTuple

from pyqs.packing.functions import ANY_MODULE
from pyqs.wire import blobs
from pyqs.wire.blobs import Blob

Sources = dict[str, tuple[str, bytes]]
"""Module name to (path, source). A package's path ends in `__init__.py`, whether or not that exists."""

_STDLIB = os.path.dirname(os.__file__) + os.sep
_INSTALLED = re.compile(r"/(site|dist)-packages/")
# Parsing every file would be exact, and a hundred times slower. A false hit costs one more file.
_IMPORT = re.compile(
    rb"(?:^|[;:])[ \t]*(?:from[ \t]+(\w+)[\w.]*[ \t]+import|import[ \t]+((?:[\w.]+(?: +as +\w+)?(?: *, *)?)+))"
    rb"|(?:import_module|__import__)\(\s*(?:f?['\"](\w+))?",
    re.MULTILINE,
)
_spec_of = operator.attrgetter("__spec__")


class _Unit(NamedTuple):
    blob: Blob
    imports: set[str]


class UserCode:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._version = 0
        self._module_count = 0
        self._watched: tuple[list[str], list[ModuleSpec]] = [], []
        self._read_under: dict[str, ModuleSpec] = {}
        self._files: dict[str, bytes] = {}
        self._units: dict[str, _Unit | None] = {}
        self._is_users: dict[str, bool] = {}

    def version(self) -> int:
        """A number that changes when the user's code has been imported or reloaded."""
        names, specs = self._watched
        try:
            same = len(sys.modules) == self._module_count and (
                not names or all(map(operator.is_, map(_spec_of, map(sys.modules.get, names)), specs))
            )
        except AttributeError:  # one has been removed from `sys.modules`
            same = False
        if not same:
            self._look_again()
        return self._version

    def files(self) -> dict[str, bytes]:
        """The text of every file of the user's that has been imported or sent, by path."""
        self.version()
        return dict(self._files)

    def needed_by(self, modules: Iterable[str]) -> dict[str, Blob]:
        """The units of those modules and of all that they import, by top-level name."""
        with self._lock:
            needed: dict[str, Blob] = {}
            pending = list(dict.fromkeys(module.partition(".")[0] for module in modules))
            for top in pending:
                if top == ANY_MODULE:
                    imports = {name.partition(".")[0] for name in self._watched[0]}
                elif unit := self._unit(top):
                    needed[top], imports = unit
                else:
                    continue
                pending += sorted(imports.difference(pending))
            return needed

    def _look_again(self) -> None:
        with self._lock:
            modules = dict(sys.modules)
            watched: dict[str, ModuleSpec] = {}
            for name, module in modules.items():
                top = name.partition(".")[0]
                if top not in self._is_users:
                    self._is_users[top] = _belongs_to_user(getattr(modules.get(top), "__spec__", None))
                spec = getattr(module, "__spec__", None) if self._is_users[top] else None
                if spec and spec.name == name and (spec.origin or "").endswith(".py"):
                    watched[name] = spec
                    if self._read_under.get(name) is not spec:
                        self._read_under[name] = spec
                        self._files.pop(spec.origin, None)
                        self._read(spec.origin)
                        self._units.pop(top, None)
                        self._version += 1
            self._watched = list(watched), list(watched.values())
            self._module_count = len(modules)

    def _read(self, path: str) -> bytes | None:
        if path not in self._files:
            try:
                with open(path, "rb") as file:
                    self._files[path] = file.read()
            except OSError:
                return None
        return self._files[path]

    def _unit(self, top: str) -> _Unit | None:
        if top not in self._units:
            sources = self._sources(top)
            imports = {name for _, source in sources.values() for name in _imports(source)}
            self._units[top] = _Unit(blobs.capture(marshal.dumps(sources, 2)), imports) if sources else None
        return self._units[top]

    def _sources(self, top: str) -> Sources:
        if not top.isidentifier() or (top in sys.stdlib_module_names and top not in self._read_under):
            return {}
        try:
            spec = importlib.util.find_spec(top)
        except (ImportError, ValueError):
            return {}
        if not spec or not _belongs_to_user(spec):
            return {}
        paths = {top: spec.origin} if spec.origin and spec.origin.endswith(".py") else {}
        for folder in spec.submodule_search_locations or ():
            paths = _walk(top, folder) | paths
        paths |= {n: s.origin for n, s in self._read_under.items() if n.startswith(f"{top}.") and s.origin}
        sources = {name: (path, text) for name, path in paths.items() if (text := self._read(path)) is not None}
        for name, (path, _) in list(sources.items()):  # folders with no __init__.py
            folder = os.path.dirname(path.removesuffix("/__init__.py"))
            while (name := name.rpartition(".")[0]) and name not in sources:
                sources[name] = (os.path.join(folder, "__init__.py"), b"")
                folder = os.path.dirname(folder)
        return dict(sorted(sources.items()))


def _belongs_to_user(spec: ModuleSpec | None) -> bool:
    if spec is None or spec.name in ("pyqs", "__main__"):
        return False
    places = [spec.origin] if spec.has_location else list(spec.submodule_search_locations or ())
    if not places or not places[0] or places[0].startswith(_STDLIB) or _INSTALLED.search(places[0]):
        return False
    home = os.path.dirname(places[0].removesuffix("/__init__.py"))
    return not glob.glob(f"{glob.escape(home)}/{glob.escape(spec.name)}-*.dist-info")  # pip install --target


def _walk(package: str, folder: str) -> dict[str, str]:
    paths = {}
    for parent, folders, files in os.walk(folder):
        importable = "pyvenv.cfg" not in files
        folders[:] = [name for name in folders if importable and name.isidentifier()]
        prefix = package + parent[len(folder) :].replace(os.sep, ".")
        for stem, suffix in map(os.path.splitext, files):
            if suffix == ".py" and stem.isidentifier():
                paths[prefix if stem == "__init__" else f"{prefix}.{stem}"] = os.path.join(parent, stem + suffix)
    return paths


def _imports(source: bytes) -> set[str]:
    found = set()
    for origin, listed, chosen in _IMPORT.findall(source.removeprefix(b"\xef\xbb\xbf")):
        names = (origin or listed or chosen).decode() or ANY_MODULE
        found |= {re.split(r"[. ]", name.strip())[0] for name in names.split(",")}
    return found


user_code = UserCode()
