"""The key by which a journal knows a call again in a later run.

A pickle will not do: it changes with the order of a set, a class's random id and a function's line number.
This writes a call out in a form that has none of those. Whatever could change the result is part of it,
the order of a dict included, and a call that cannot be written out has no key and is computed again.
"""

import enum
import functools
import hashlib
import marshal
import os
import pickle
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from types import CodeType, FunctionType, ModuleType
from typing import Any

from cloudpickle import cloudpickle

from pyqs.packing.pickler import ATOMS, look_up
from pyqs.packing.scripts import TYPE_VARIABLES, is_script, script_of
from pyqs.wire import blobs

_INCIDENTAL = {"__doc__", "__firstlineno__", "__static_attributes__", "__slotnames__", "__annotations__", "_abc_impl"}
_SET_REDUCERS: tuple[object, ...] = (set.__reduce__, frozenset.__reduce__)
_CONTEXTS_KEPT = 256
_MARSHAL_VERSION = 2  # later ones write equal values differently, depending on who else refers to them


class KeyMaker:
    """With `with_code`, an edit of the code that a call uses gives it another key."""

    def __init__(self, *, with_code: bool) -> None:
        self._with_code = with_code
        self._surroundings: dict[str, bytes] = {}
        self._given: Counter[bytes] = Counter()
        self.initialization = b""  # stands for what has prepared the workers, on which any result may depend

    def add_initialization(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None, context: str
    ) -> None:
        self.initialization = self.of_call(function, args, kwargs, context) or os.urandom(16)

    def of_call(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None, context: str
    ) -> bytes | None:
        form = _Form(self._with_code)
        try:
            call = form.of(function), form.of(tuple(args)), form.of(kwargs or None)
            if context not in self._surroundings:  # one context means the same globals and modules
                if len(self._surroundings) >= _CONTEXTS_KEPT:
                    self._surroundings.clear()
                units = sorted(marshal.loads(blobs.find(context).view)[1].items()) if self._with_code else None
                self._surroundings[context] = _digest((_Form(self._with_code).of_globals(form.globals), units))
            return _digest((call, self._surroundings[context], self.initialization))
        except Exception:
            return None

    def of_name(self, key: object) -> bytes | None:
        """For a task's own `key`. Tasks that share one are told apart by their order."""
        try:
            digest = _digest(("key", _Form(with_code=False).of(key)))
        except Exception:
            return None
        self._given[digest] += 1
        return _digest((digest, self._given[digest]))


def _digest(form: Any) -> bytes:
    return hashlib.sha256(marshal.dumps(form, _MARSHAL_VERSION)).digest()[:16]


class _Form:
    """Turns values into nested plain data. Every compound is a list that starts with its kind."""

    def __init__(self, with_code: bool) -> None:
        self._with_code = with_code
        self._seen: dict[int, tuple[int, object]] = {}
        self.globals: set[tuple[str, str]] = set()  # of script modules, which the values use

    def of(self, value: Any) -> Any:
        kind = type(value)
        if kind in ATOMS:
            return value
        if kind is tuple:
            return value if ATOMS.issuperset(map(type, value)) else ["tuple", *map(self.of, value)]
        if (kind is FunctionType or isinstance(value, type)) and (name := self._name(value)):
            return name
        if id(value) in self._seen:  # a task can tell one list held twice from two equal lists
            return ["again", self._seen[id(value)][0]]
        self._seen[id(value)] = len(self._seen), value
        return self._of_compound(value)

    def of_globals(self, names: set[tuple[str, str]]) -> Any:
        self.globals |= names
        forms: dict[tuple[str, str], Any] = {}
        while missing := sorted(self.globals - forms.keys()):
            for module, name in missing:
                value = vars(sys.modules[module]).get(name)
                value = value.__wrapped__ if hasattr(value, "cache_parameters") else value  # type: ignore[union-attr]
                is_definition = isinstance(value, FunctionType | type) and is_script(sys.modules.get(value.__module__))
                forms[module, name] = self._of_definition(value, self._with_code) if is_definition else self.of(value)
        return sorted(forms.items())

    def _name(self, value: Any) -> Any:
        module = sys.modules.get(value.__module__)
        if look_up(module, value.__qualname__) is not value and value.__module__ != "builtins":
            return None
        if is_script(module):
            self.globals.add((value.__module__, value.__qualname__.partition(".")[0]))
        return ["name", value.__module__, value.__qualname__]

    def _of_compound(self, value: Any) -> Any:
        kind = type(value)
        if kind is list:
            return ["list", self.of(tuple(value))]
        if kind is dict:
            return ["dict", self.of(tuple(value)), self.of(tuple(value.values()))]
        if kind in (set, frozenset):
            return [kind.__name__, *sorted(map(self._of_member, value))]
        if isinstance(value, set | frozenset) and kind.__reduce__ in _SET_REDUCERS:
            return ["set", self.of(kind), self.of(set(value)), self.of(value.__getstate__())]
        if isinstance(value, TYPE_VARIABLES):
            return ["type", repr(value)]
        if kind in (bytearray, pickle.PickleBuffer):
            return [kind.__name__, hashlib.sha256(pickle.PickleBuffer(value).raw()).digest()]
        if kind is FunctionType or isinstance(value, type):
            return self._of_definition(value, with_code=True)  # with no name, only its code tells it from another
        if kind is CodeType:
            return ["code", value.co_code, value.co_names, value.co_varnames, self.of(value.co_consts)]
        if isinstance(value, ModuleType):
            return ["module", value.__name__]
        if isinstance(value, Future):
            return ["input"]
        return self._of_object(value)

    def _of_member(self, member: Any) -> bytes:
        """What one member of a set looks like must not depend on which came before it."""
        seen = self._seen
        self._seen = seen if type(member) in ATOMS else dict(seen)
        form = marshal.dumps(self.of(member), _MARSHAL_VERSION)
        self._seen = seen
        return form

    def _of_object(self, value: Any) -> Any:
        reduce = cloudpickle.Pickler.dispatch_table.get(type(value))
        parts = reduce(value) if reduce else value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        if isinstance(parts, str):
            module = pickle.whichmodule(value, parts)  # type: ignore[attr-defined]
            if is_script(sys.modules.get(module)):
                self.globals.add((module, parts))
            return ["name", module, parts]
        return ["object", *(self.of(tuple(part) if isinstance(part, Iterator) else part) for part in parts)]

    def _of_definition(self, value: Any, with_code: bool) -> Any:
        if isinstance(value, staticmethod | classmethod):
            return self._of_definition(value.__func__, with_code)
        if isinstance(value, functools.cached_property):
            return self._of_definition(value.func, with_code)
        if isinstance(value, type):
            own = {k: v for k, v in vars(value).items() if not _is_bookkeeping(value, k, v)}
            return ["class", value.__qualname__, self.of(value.__bases__), *self._of_members(own, with_code)]
        if type(value) is not FunctionType:
            return self.of(value)
        used = [name for name in cloudpickle._extract_code_globals(value.__code__) if name in value.__globals__]
        if script := script_of(value):
            self.globals.update((script, name) for name in used)
            used = []
        cells = tuple(map(cloudpickle._get_cell_contents, value.__closure__ or ()))
        state = value.__defaults__, value.__kwdefaults__, vars(value), cells, [value.__globals__[n] for n in used]
        return ["function", value.__qualname__, self.of(value.__code__) if with_code else None, self.of(state)]

    def _of_members(self, members: dict[str, Any], with_code: bool) -> Iterator[Any]:
        for name, member in members.items():
            is_method = isinstance(member, FunctionType | staticmethod | classmethod | functools.cached_property)
            yield name, self._of_definition(member, with_code) if is_method else self.of(member)


def _is_bookkeeping(cls: type, name: str, value: Any) -> bool:
    """What Python and its libraries keep in a class, and the methods that they write for it."""
    if isinstance(value, FunctionType):
        return not is_script(sys.modules.get(value.__module__)) and name.startswith("_")
    if name in _INCIDENTAL:
        return True
    is_reserved = name[:2] == "__" == name[-2:] or (issubclass(cls, enum.Enum) and name[0] == "_" == name[-1])
    return is_reserved and not callable(value) and not _can_marshal(value)


def _can_marshal(value: Any) -> bool:
    try:
        marshal.dumps(value)
    except ValueError:
        return False
    return True
