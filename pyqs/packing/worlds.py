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
from typing import Any

from pyqs.packing import parcel
from pyqs.packing.parcel import Fetch

_WORLDS_KEPT = 16

importing = 0
"""How many of the user's modules this worker is in the middle of importing."""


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
        name, units, scripts, entries, refs = marshal.loads(self.fetch(context_id).view)
        world = self._worlds[name] = self._worlds.pop(name, None) or _World()
        if len(self._worlds) > _WORLDS_KEPT:
            self._worlds.popitem(last=False)
        if world is not self._current:
            if self._current:
                self._current.leave()
            self._current = world
            world.arrive()
        world.install_units(units, self.fetch)
        world.install_globals(scripts, entries, self.fetch)
        self.context_id, self.refs = context_id, (context_id, *refs)

    def borrow(self, context_id: str) -> None:
        """Add what another context has and the running task's lacks, and change nothing that is there."""
        if self._current and context_id != self.context_id:
            _, units, scripts, entries, _ = marshal.loads(self.fetch(context_id).view)
            self._current.install_missing(units, scripts, entries, self.fetch)


class _World:
    """One owner's modules. It is also the import system's finder and loader for them."""

    def __init__(self) -> None:
        self._units: dict[str, str] = {}
        self._sources: dict[str, tuple[str, bytes]] = {}
        self._scripts: dict[str, ModuleType] = {}
        self._installed: dict[tuple[str, str], tuple[bytes, bool]] = {}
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
            self._installed = {name: sent for name, sent in self._installed.items() if not sent[1]}
        for top, blob_id in units.items():
            if self._units.get(top) != blob_id:
                sources = marshal.loads(fetch(blob_id).view)
                if not _is_loaded_from(top, sources[top][1]):
                    _forget_modules([top])
                self._sources = {n: s for n, s in self._sources.items() if n.partition(".")[0] != top} | sources
                self._units[top] = blob_id

    def install_globals(self, scripts: dict[str, Any], entries: list[tuple[Any, ...]], fetch: Fetch) -> None:
        for name, header in scripts.items():
            if name not in self._scripts:
                module = sys.modules[name] = self._scripts[name] = ModuleType(name)
                vars(module).update(header, __pyqs_script__=True)
        for script, name, data, digest, holds_users_modules in entries:
            if self._installed.get((script, name), [None])[0] != digest:
                setattr(self._scripts[script], name, parcel.load(data, fetch, _load_global))
                self._installed[script, name] = digest, holds_users_modules

    def install_missing(
        self, units: dict[str, str], scripts: dict[str, Any], entries: list[tuple[Any, ...]], fetch: Fetch
    ) -> None:
        self.install_units({top: blob_id for top, blob_id in units.items() if top not in self._units}, fetch)
        self.install_globals(scripts, [entry for entry in entries if entry[:2] not in self._installed], fetch)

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
    def persistent_load(self, reference: str) -> Any:
        script, name = reference.rsplit(" ", 1)
        return getattr(sys.modules[script], name)


def _load_global(data: bytes, **options: Any) -> Any:
    return _GlobalUnpickler(io.BytesIO(data), **options).load()


def _forget_modules(tops: Any) -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in tops}


def _is_loaded_from(name: str, source: bytes) -> bool:
    """A module that `--load` has imported keeps its state, unless the task brings other code for it."""
    return getattr(sys.modules.get(name), "__pyqs_source__", None) == source
