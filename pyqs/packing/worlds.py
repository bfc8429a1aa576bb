"""A worker's side of contexts: each owner's script modules and own modules, swapped in for its tasks."""

import importlib.util
import io
import linecache
import marshal
import os
import pickle
import sys
from collections import OrderedDict
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple

from pyqs.packing import parcel
from pyqs.packing.parcel import Fetch
from pyqs.packing.pickler import Name

_WORLDS_KEPT = 16

importing = 0
"""How many of the user's modules this worker is in the middle of importing."""


Entry = tuple[tuple[Name, ...], bytes, bytes, bool]
"""In a context: (globals, the parcel of their values, a digest of it and of all it holds, has_users_code)."""


class _Sent(NamedTuple):
    value: Any
    digest: bytes
    has_users_code: bool


class Worlds:
    of_this_process: "Worlds"

    def __init__(self, fetch: Fetch) -> None:
        Worlds.of_this_process = self
        self.fetch = fetch
        self.context_id = ""
        self.refs: tuple[str, ...] = ()  # the current context, and the blobs that it needs
        self._worlds: OrderedDict[str, _World] = OrderedDict()
        self._current: _World | None = None

    def enter(self, context_id: str) -> None:
        if context_id == self.context_id:
            return
        self.context_id = ""
        name, units, scripts, entries, absent, refs = marshal.loads(self.fetch(context_id).view)
        world = self._worlds[name] = self._worlds.get(name) or _World()
        self._worlds.move_to_end(name)
        if len(self._worlds) > _WORLDS_KEPT:
            self._worlds.popitem(last=False)
        if world is not self._current:
            if self._current:
                self._current.leave()
            self._current = world
            world.arrive()
        world.install_units(units, self.fetch)
        world.install_globals(scripts, entries, self.fetch)
        world.remove_globals(absent)
        self.context_id, self.refs = context_id, (context_id, *refs)

    def borrow(self, context_id: str) -> None:
        """Add what another context has and the running task's lacks, and change nothing that is there."""
        if self._current and context_id != self.context_id:
            _, units, scripts, entries, _, _ = marshal.loads(self.fetch(context_id).view)
            self._current.install_missing(units, scripts, entries, self.fetch)


class _World:
    """One owner's modules. It is also the import system's finder and loader for them."""

    def __init__(self) -> None:
        self._units: dict[str, str] = {}
        self._sources: dict[str, tuple[str, bytes]] = {}
        self._scripts: dict[str, ModuleType] = {}
        self._installed: dict[Name, _Sent] = {}
        self._put_away: dict[str, ModuleType] = {}

    def arrive(self) -> None:
        sys.meta_path.insert(0, self)
        sys.modules.update(self._put_away | self._scripts)

    def leave(self) -> None:
        sys.meta_path.remove(self)
        self._put_away = _forget_modules(self._units)
        for name in self._scripts.keys() - {"__main__"}:
            sys.modules.pop(name, None)

    def install_units(self, units: dict[str, str], fetch: Fetch) -> None:
        if any(self._units.get(top, blob_id) != blob_id for top, blob_id in units.items()):
            # Any of them may hold on to the one that was reloaded, so all are imported afresh.
            _forget_modules(self._units)
            self._installed = {name: sent for name, sent in self._installed.items() if not sent.has_users_code}
        for top, blob_id in units.items():
            if self._units.get(top) != blob_id:
                sources = marshal.loads(fetch(blob_id).view)
                if not _is_loaded_from(top, sources[top][1]):
                    _forget_modules([top])
                self._sources = {n: s for n, s in self._sources.items() if n.partition(".")[0] != top} | sources
                self._units[top] = blob_id

    def install_globals(self, scripts: dict[str, Any], entries: list[Entry], fetch: Fetch) -> None:
        for script, header in scripts.items():
            if script not in self._scripts:
                module = sys.modules[script] = self._scripts[script] = ModuleType(script)
                vars(module).update(header, __pyqs_script__=True)
        for names, data, digest, has_users_code in entries:
            known = [self._installed.get(name) for name in names]
            if not all(sent and sent.digest == digest for sent in known):
                for name, value in zip(names, parcel.load(data, fetch, self._load), strict=True):
                    setattr(self._scripts[name[0]], name[1], value)
                    self._installed[name] = _Sent(value, digest, has_users_code)

    def remove_globals(self, names: list[Name]) -> None:
        """Those that the owner has deleted. One that only this worker has made stays."""
        for name in names:
            if self._installed.pop(name, None):
                vars(self._scripts[name[0]]).pop(name[1], None)

    def install_missing(
        self, units: dict[str, str], scripts: dict[str, Any], entries: list[Entry], fetch: Fetch
    ) -> None:
        self.install_units({top: blob_id for top, blob_id in units.items() if top not in self._units}, fetch)
        self.install_globals(scripts, [entry for entry in entries if entry[0][0] not in self._installed], fetch)

    def _load(self, data: bytes, **options: Any) -> Any:
        return _GlobalUnpickler(io.BytesIO(data), self._installed, **options).load()

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if name not in self._sources:
            return None
        file = self._sources[name][0]
        folders = [os.path.dirname(file)] if file.endswith("/__init__.py") else None
        return importlib.util.spec_from_file_location(
            name, file, loader=_Loader(name, *self._sources[name]), submodule_search_locations=folders
        )


class _Loader(importlib.machinery.SourceFileLoader):
    """Runs the source that was sent, not what the file holds now. Data files beside it are read as usual."""

    def __init__(self, name: str, path: str, source: bytes) -> None:
        super().__init__(name, path)
        self._source = source

    def get_source(self, fullname: str) -> str:
        return importlib.util.decode_source(self._source)

    def get_code(self, fullname: str) -> Any:
        lines = self.get_source(fullname).splitlines(keepends=True)
        linecache.cache[self.path] = (len(self._source), None, lines, self.path)  # for tracebacks
        return self.source_to_code(self._source, self.path)

    def exec_module(self, module: ModuleType) -> None:
        global importing
        importing += 1
        try:
            super().exec_module(module)
        finally:
            importing -= 1


class _GlobalUnpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, installed: dict[Name, _Sent], **options: Any) -> None:
        super().__init__(file, **options)
        self._installed = installed

    def persistent_load(self, name: Name) -> Any:
        return self._installed[name].value  # a task may have bound the name to something else since


def _forget_modules(tops: Any) -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in tops}


def _is_loaded_from(name: str, source: bytes) -> bool:
    """A module that `--load` has imported keeps its state, unless the task brings other code for it."""
    return getattr(sys.modules.get(name), "__pyqs_source__", None) == source
