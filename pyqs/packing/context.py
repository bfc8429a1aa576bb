"""A task's context: the script globals and the user's modules that it needs, as they were at submission.

Many tasks share one context. A worker installs a global only when it differs from what was last
*sent*, so what an initializer or an earlier task made of it stays, and a change by the caller is seen.
"""

import dataclasses
import enum
import hashlib
import marshal
import operator
import os
import pathlib
import re
import sys
from collections.abc import Iterable
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    ModuleType,
)
from typing import Any, NamedTuple

from cloudpickle import cloudpickle

from pyqs.errors import NotPicklable
from pyqs.packing.pickler import ATOMS, Name, Pickler
from pyqs.packing.scripts import is_script
from pyqs.packing.user_code import user_code
from pyqs.wire import blobs
from pyqs.wire.blobs import Blob, Cargo

_WORLD = os.urandom(8).hex()  # tells this process's modules from another client's of the same name
_MISSING = object()
_HEADER = ("__file__", "__package__")
_UNCHANGING = (
    *(range, re.Pattern, pathlib.PurePath, enum.Enum, ModuleType, CodeType),
    *(BuiltinFunctionType, GetSetDescriptorType, MemberDescriptorType),
)


class Global(NamedTuple):
    data: bytes
    digest: bytes  # of `data` and of the globals inside it
    modules: list[str]  # importable ones that loading it needs
    cargo: list[Blob]


class Context:
    def __init__(self, names: Iterable[Name]) -> None:
        self._code_version = user_code.version()
        self.values: dict[Name, Any] = {}
        self._modules: set[str] = set()
        self._scripts: dict[str, dict[str, Any]] = {}
        self._discover(list(names))
        self._bindings = [(vars(sys.modules[m]), name, value) for (m, name), value in self.values.items()]
        self.values = {name: value for name, value in self.values.items() if value is not _MISSING}

        # One object under two names, or inside another global, must stay one object on the worker.
        self._shared = {id(v): name for name, v in reversed(self.values.items()) if type(v) not in ATOMS}
        self._globals: dict[Name, Global] = {}
        self._open: set[Name] = set()
        self._watched: list[tuple[Any, list[Any]]] = []
        self._mutable = [name for name, value in self.values.items() if not self._watch(value)]
        for name in self.values:
            self._record(name)

        self.units = user_code.needed_by(sorted(self._modules))
        entries = [
            (*name, entry.data, entry.digest, any(m.partition(".")[0] in self.units for m in entry.modules))
            for name, entry in self._globals.items()
        ]
        units = {top: blob.id for top, blob in self.units.items()}
        inner = Cargo.of([*self.units.values(), *(part for entry in self._globals.values() for part in entry.cargo)])
        blob = blobs.capture(marshal.dumps((_WORLD, units, self._scripts, entries, inner.refs), 2))
        self.cargo = Cargo.of([blob, *inner.blobs])

    def is_current(self) -> bool:
        """Whether a new context for the same names would come out the same. This runs for every task."""
        if user_code.version() != self._code_version:
            return False
        for namespace, name, value in self._bindings:
            if namespace.get(name, _MISSING) is not value:
                return False
        for definition, parts in self._watched:
            now = _parts(definition)
            if len(now) != len(parts) or not all(map(operator.is_, now, parts)):
                return False
        return not self._mutable or all(self._dump(name).data == self._globals[name].data for name in self._mutable)

    def _discover(self, pending: list[Name]) -> None:
        for module, qualname in pending:
            home = sys.modules.get(module)
            if not is_script(home):
                self._modules.add(module)
                continue
            namespace = vars(home)
            self._scripts[module] = {k: namespace[k] for k in _HEADER if isinstance(namespace.get(k), str)}
            name = (module, qualname.partition(".")[0])
            if name[1] and name not in self.values:
                value = self.values[name] = namespace.get(name[1], _MISSING)
                if value is not _MISSING and type(value) not in ATOMS:
                    pickler = _DefinitionPickler(value)
                    pickler.parcel_of(name)
                    pending += pickler.names

    def _record(self, name: Name) -> Global:
        if name not in self._globals:
            self._globals[name] = self._dump(name)  # after those inside it, which is the order to load them in
        return self._globals[name]

    def _dump(self, name: Name) -> Global:
        self._open.add(name)
        pickler = _GlobalPickler(name, self)
        try:
            data = pickler.parcel_of(name)
        finally:
            self._open.discard(name)
        inside = [self._globals[other] for other in pickler.inside]
        digest = hashlib.sha256(b"".join([data, *(entry.digest for entry in inside)])).digest()
        modules = [module for module, _ in pickler.names] + [m for entry in inside for m in entry.modules]
        return Global(data, digest, list(set(modules)), pickler.cargo)

    def reference(self, obj: object, holder: Name) -> Name | None:
        """The other global that `obj` is, unless that one would need `holder` to be loaded first."""
        name = self._shared.get(id(obj))
        if name is None or name in self._open:
            return None
        if holder in self._globals:  # pickled again, to compare: cycles must be broken where they were before
            order = list(self._globals)
            return name if order.index(name) < order.index(holder) else None
        self._record(name)
        return name

    def _watch(self, value: Any, depth: int = 0) -> bool:
        """Whether a look at its functions' and classes' parts will show any change, with no pickling."""
        kind = type(value)
        if kind in ATOMS or isinstance(value, _UNCHANGING) or kind is object:
            return True
        if depth and id(value) in self._shared:
            return True  # it is watched under its own name
        if kind in (tuple, frozenset):
            return all(self._watch(item, depth + 1) for item in value)
        if kind in (staticmethod, classmethod):
            return self._watch(value.__func__, depth + 1)
        if kind is property:
            return self._watch((value.fget, value.fset, value.fdel), depth + 1)
        if not (kind is FunctionType or isinstance(value, type)):
            return kind.__name__ in ("_abc_data", "_tuplegetter", "_lru_cache_wrapper", "ufunc")
        if not is_script(sys.modules.get(value.__module__)) and "<" not in value.__qualname__:
            return True
        if any(value is watched for watched, _ in self._watched):
            return True
        if not depth or kind is not FunctionType or value.__closure__:
            self._watched.append((value, _parts(value)))
        if kind is FunctionType:
            return all(self._watch(part, depth + 1) for part in _parts(value))
        if issubclass(value, enum.Enum):
            return True
        # Python's own bookkeeping in a class, such as `__annotations__`, is mutable but stays as it is.
        generated = dataclasses.is_dataclass(value) or issubclass(value, tuple)
        return all(
            self._watch(part, depth + 1)
            for name, part in vars(value).items()
            if not (name == "_field_defaults" or (name[:2] == "__" == name[-2:] and (generated or not callable(part))))
        )


def _parts(definition: Any) -> list[Any]:
    if type(definition) is not FunctionType:
        return list(vars(definition).values())
    parts = [definition.__code__, definition.__defaults__, *vars(definition).values()]
    if definition.__kwdefaults__:
        parts += definition.__kwdefaults__.values()
    if definition.__closure__:
        parts += map(cloudpickle._get_cell_contents, definition.__closure__)
    return parts


class _DefinitionPickler(Pickler):
    """Pickles one global. If that is a script's function or class, its name alone will not do."""

    def __init__(self, value: Any) -> None:
        super().__init__()
        self._value = value

    def parcel_of(self, name: Name) -> bytes:
        try:
            return self.parcel(self._value)
        except Exception as error:
            raise NotPicklable(
                f"the task uses the global {name[1]!r}, a {type(self._value).__name__}, which cannot be "
                f"pickled ({error}); make it inside the task or in an initializer"
            ) from None

    def has_name(self, obj: Any) -> bool:
        if not super().has_name(obj):
            return False
        if is_script(sys.modules[obj.__module__]):
            self.names.append((obj.__module__, obj.__qualname__))
            return self._may_name(getattr(sys.modules[obj.__module__], obj.__qualname__.partition(".")[0]))
        return True

    def _may_name(self, outermost: object) -> bool:
        return outermost is not self._value

    def _reduce_sentinel(self, obj: object) -> Any:
        return NotImplemented


class _GlobalPickler(_DefinitionPickler):
    """Pickles one global, with references in place of the other globals that it holds."""

    def __init__(self, name: Name, context: Context) -> None:
        self._name, self._context = name, context
        self.inside: list[Name] = []
        super().__init__(context.values[name])

    def persistent_id(self, obj: object) -> str | None:
        if type(obj) in ATOMS or not (name := self._context.reference(obj, self._name)):
            return None
        self.inside.append(name)
        return " ".join(name)

    def _may_name(self, outermost: object) -> bool:
        return self.persistent_id(outermost) is not None
