"""A task's context: the script globals and the user's modules that it needs, as they were at submission.

Many tasks share one context. A worker installs a global only when it differs from what was last
*sent*, so what an initializer or an earlier task made of it stays, and a change by the caller is seen.
"""

import dataclasses
import enum
import functools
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

from pyqs.errors import Error, NotPicklable, kind_of
from pyqs.packing.pickler import ATOMS, Name, Pickler
from pyqs.packing.scripts import fill_class, is_script
from pyqs.packing.user_code import user_code
from pyqs.packing.worlds import Entry
from pyqs.wire import blobs
from pyqs.wire.blobs import Blob, Cargo

_WORLD = os.urandom(8).hex()  # tells this process's modules from another client's of the same name
_MISSING = object()
_HEADER = ("__file__", "__package__")
_PYTHONS_OWN = re.compile(r"__\w+__|_+\d*")  # a prompt rebinds `_` to whatever it has shown
_UNCHANGING = (
    *(range, re.Pattern, pathlib.PurePath, enum.Enum, ModuleType, CodeType),
    *(BuiltinFunctionType, GetSetDescriptorType, MemberDescriptorType),
)


class _Owner(NamedTuple):
    """The first global name that an object was given."""

    name: Name
    rank: int
    value: Any  # kept, so that no other object can get its id


class _Pickled(NamedTuple):
    """One global, or several that hold one another and so can only be loaded together."""

    names: tuple[Name, ...]
    data: bytes
    holds: list[Name]  # the other globals inside it, which must be loaded first
    passed_over: set[Name]  # those inside it that were copied, since nothing else used them
    uses: list[Name]  # what it names
    cargo: list[Blob]


class Context:
    def __init__(self, names: Iterable[Name]) -> None:
        self._code_version = user_code.version()
        self._values: dict[Name, Any] = {}
        self._modules: set[str] = set()
        self._scripts: dict[str, dict[str, Any]] = {}
        self._owners: dict[int, _Owner] = {}
        alone = self._discover(list(names))
        pickles = [alone[group[0]] if len(group) == 1 else self._pickle(group) for group in _in_loading_order(alone)]

        self._bindings = [(vars(sys.modules[m]), name, value) for (m, name), value in self._values.items()]
        self._watched: list[tuple[Any, list[Any]]] = []
        self._mutable = [p for p in pickles if not all(self._watch(self._values[name]) for name in p.names)]

        self.units = user_code.needed_by(sorted(self._modules))
        units = {top: blob.id for top, blob in self.units.items()}
        absent = [name for name in self._values if name not in alone]
        inner = Cargo.of([*self.units.values(), *(part for pickled in pickles for part in pickled.cargo)])
        contents = _WORLD, units, self._scripts, self._entries(pickles), absent, inner.refs
        self.cargo = Cargo.of([blobs.capture(marshal.dumps(contents, 2)), *inner.blobs])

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
        return not self._mutable or all(self._pickle(before.names).data == before.data for before in self._mutable)

    def _discover(self, pending: list[Name]) -> dict[Name, _Pickled]:
        found = {}
        for module, qualname in pending:
            home = sys.modules.get(module)
            if not is_script(home):
                self._modules.add(module)
                continue
            if module not in self._scripts:
                self._meet_script(module, dict(vars(home)))
            name = (module, qualname.partition(".")[0])
            if name[1] and name not in self._values:
                self._values[name] = vars(home).get(name[1], _MISSING)
                if self._values[name] is not _MISSING:
                    found[name] = self._pickle((name,))
                    pending += found[name].holds + found[name].uses
        return {name: self._pickle((name,)) if p.passed_over & found.keys() else p for name, p in found.items()}

    def _meet_script(self, module: str, namespace: dict[str, Any]) -> None:
        header = self._scripts[module] = {k: namespace[k] for k in _HEADER if isinstance(namespace.get(k), str)}
        if header.get("__package__"):  # for relative imports
            self._modules.add(header["__package__"])
        # One object under two names, or inside another global, must stay one object on the worker. It belongs
        # to its first name even if this task does not use that, or it would differ from one context to the next.
        for name, value in namespace.items():
            if not _is_constant(value) and not _PYTHONS_OWN.fullmatch(name):
                self._owners.setdefault(id(value), _Owner((module, name), len(self._owners), value))

    def _pickle(self, names: tuple[Name, ...]) -> _Pickled:
        values = [self._values[name] for name in names]
        pickler = _GlobalPickler(names, self._owners, self._values)
        try:
            data = pickler.parcel(values)
        except Error:
            raise
        except Exception as error:
            raise NotPicklable(
                f"the task uses the global {names[0][1]!r}, {kind_of(values[0])}, which cannot be "
                f"pickled ({error}); make it inside the task or in an initializer"
            ) from None
        return _Pickled(names, data, pickler.holds, pickler.passed_over, pickler.names, pickler.cargo)

    def _entries(self, pickles: list[_Pickled]) -> list[Entry]:
        entries: dict[Name, Entry] = {}
        for names, data, holds, _, uses, _ in pickles:
            held = [entries[name] for name in dict.fromkeys(holds)]
            digest = hashlib.sha256(b"".join([data, *(entry[2] for entry in held)])).digest()
            has_users_code = any(m.partition(".")[0] in self.units for m, _ in uses) or any(e[3] for e in held)
            entries |= dict.fromkeys(names, (names, data, digest, has_users_code))
        return [entries[pickled.names[0]] for pickled in pickles]

    def _watch(self, value: Any, depth: int = 0) -> bool:
        """Whether a look at its functions' and classes' parts will show any change, with no pickling."""
        kind = type(value)
        if kind is object or _is_constant(value):
            return True
        if depth and id(value) in self._owners and self._owners[id(value)].name in self._values:
            return True  # it is watched under its own name
        if kind in (tuple, frozenset):
            return all(self._watch(item, depth + 1) for item in value)
        if kind in (staticmethod, classmethod):
            return self._watch(value.__func__, depth + 1)
        if kind is functools.cached_property:
            return self._watch(value.func, depth + 1)
        if kind is property:
            return self._watch((value.fget, value.fset, value.fdel), depth + 1)
        if not issubclass(kind, FunctionType | type):
            return kind.__name__ in ("_abc_data", "_tuplegetter", "_lru_cache_wrapper", "ufunc")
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


def _is_constant(value: Any) -> bool:
    """Whether it cannot change, or the worker has it by importing."""
    kind = type(value)  # `isinstance` would ask a proxy for its class, which may run anything
    if issubclass(kind, FunctionType | type):
        return not is_script(sys.modules.get(value.__module__)) and "<" not in value.__qualname__
    return kind in ATOMS or issubclass(kind, _UNCHANGING) or (kind is tuple and not value)


def _in_loading_order(pickles: dict[Name, _Pickled]) -> list[tuple[Name, ...]]:
    """The globals in groups, each after those that it holds. A cycle of globals is one group."""
    reach: dict[Name, set[Name]] = {}
    for name in pickles:
        reach[name], pending = {name}, [name]
        for holder in pending:
            pending += (new := set(pickles[holder].holds) - reach[name])
            reach[name] |= new
    order = sorted(reach, key=lambda name: (len(reach[name]), name))
    return list(dict.fromkeys(tuple(sorted(other for other in reach[name] if name in reach[other])) for name in order))


def _parts(definition: Any) -> list[Any]:
    if type(definition) is not FunctionType:
        return list(vars(definition).values())
    parts = [definition.__code__, definition.__defaults__, *vars(definition).values()]
    if definition.__kwdefaults__:
        parts += definition.__kwdefaults__.values()
    if definition.__closure__:
        parts += map(cloudpickle._get_cell_contents, definition.__closure__)
    return parts


class _GlobalPickler(Pickler):
    """Pickles globals by value, with references in place of the other globals that they hold."""

    def __init__(self, names: tuple[Name, ...], owners: dict[int, _Owner], used: dict[Name, Any]) -> None:
        self._own_names, self._owners, self._used = names, owners, used
        self._rank = min(owner.rank if (owner := owners.get(id(used[name]))) else len(owners) for name in names)
        self.holds: list[Name] = []
        self.passed_over: set[Name] = set()
        super().__init__()

    def persistent_id(self, obj: object) -> Name | None:
        owner = self._owners.get(id(obj))
        if owner is None or owner.name in self._own_names:
            return None
        # A later name is often a loop variable, which must not make what it runs over look changed.
        if owner.rank > self._rank and owner.name not in self._used and not issubclass(type(obj), FunctionType | type):
            self.passed_over.add(owner.name)
            return None
        self.holds.append(owner.name)
        return owner.name

    def has_name(self, obj: Any) -> bool:
        if not super().has_name(obj):
            return False
        home = sys.modules[obj.__module__]
        return not is_script(home) or self.persistent_id(getattr(home, obj.__qualname__.partition(".")[0])) is not None

    def by_value(self, obj: Any) -> Any:
        reduced = super().by_value(obj)
        if isinstance(obj, type) and reduced is not NotImplemented and reduced[-1] is fill_class:
            reduced[2][0].pop("__slotnames__", None)  # pickling an instance adds it, which is no change to send
        return reduced

    def _reduce_sentinel(self, obj: object) -> Any:
        return NotImplemented
