"""cloudpickle, taught about script modules, exceptions and large buffers."""

import functools
import pickle
import sys
import typing
from collections.abc import Callable
from concurrent.futures import Future
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from cloudpickle import cloudpickle

from pyqs.packing import arrays, exceptions, functions, scripts
from pyqs.packing.parcel import ParcelWriter
from pyqs.wire import blobs, likeness
from pyqs.wire.blobs import Blob

Name = tuple[str, str]
"""(module, global). An empty global stands for the module itself."""

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
"""Types whose values cannot change and hold nothing else."""

_NO_MEMO: dict[int, Any] = {}
_CACHED = type(functools.cache(len))
_DISPATCHER = functools.singledispatch(len).__code__  # type: ignore[attr-defined]
_NAMED = frozenset({FunctionType, _CACHED, typing.NewType})


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Reusable, by one thread at a time. What `parcel` meets adds to `names`, `cargo` and `inputs`."""

    dump = pickle.Pickler.dump  # cloudpickle's wrapper only rewords an error

    def __init__(self, make_blob: Callable[[memoryview], Blob] = likeness.blob_like) -> None:
        self._writer = ParcelWriter(make_blob)
        super().__init__(self._writer, pickle.HIGHEST_PROTOCOL, self._writer.keep_in_band)
        self.names: list[Name] = []
        self.cargo: list[Blob] = []
        self.inputs: list[Future[Any]] = []

    def parcel(self, value: object) -> bytes:
        try:
            self.dump(value)
            return self._writer.seal(self.cargo)
        except BaseException:
            self._writer.reset()
            raise
        finally:
            self.memo = _NO_MEMO  # `clear_memo` keeps the table, and would wipe a huge one for every later task
            self.globals_ref.clear()

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind in _NAMED or isinstance(obj, type):
            return self.by_name(obj) if self.has_name(obj) else self.by_value(obj)
        if kind is BuiltinFunctionType:
            return NotImplemented
        if kind is MethodType:
            return functions.bind, (obj.__func__, obj.__self__)
        if kind is object:
            return self._reduce_sentinel(obj)
        if isinstance(obj, _SPECIAL):
            return self._reduce_special(obj)
        return arrays.reduce(obj) if kind.__name__ == "ndarray" else NotImplemented

    def has_name(self, obj: Any) -> bool:
        """Whether the other side can find it under the name that it has here."""
        module, name = sys.modules.get(obj.__module__), obj.__qualname__
        if (look_up(module, name) if "." in name else getattr(module, name, None)) is not obj:
            return False
        return not (cloudpickle._PICKLE_BY_VALUE_MODULES and cloudpickle._is_registered_pickle_by_value(module))

    def by_name(self, obj: Any) -> Any:
        self.names.append((obj.__module__, obj.__qualname__))
        return NotImplemented

    def by_value(self, obj: Any) -> Any:
        if type(obj) is _CACHED:
            return scripts.make_cached, (obj.__wrapped__, *obj.cache_parameters().values())
        if type(obj) is typing.NewType:
            return typing.NewType, (obj.__name__, obj.__supertype__)
        if type(obj) is FunctionType and obj.__code__ is _DISPATCHER:  # its cache holds weak references
            registry = dict(vars(obj)["registry"])
            return functools.singledispatch, (registry[object],), registry, None, None, scripts.fill_dispatcher
        if type(obj) is FunctionType:
            return self._reduce_function(obj)
        in_script = scripts.is_script(sys.modules.get(obj.__module__))
        if in_script and obj not in cloudpickle._BUILTIN_TYPE_NAMES:
            reduced = cloudpickle._dynamic_class_reduce(obj)
        else:
            reduced = cloudpickle._class_reduce(obj)
        if reduced is NotImplemented or reduced[-1] is not cloudpickle._class_setstate:
            return reduced
        self.note_class(obj)
        return (*reduced[:-1], scripts.fill_class)

    def note_class(self, cls: type) -> None:
        scripts.own_classes.add(cls)

    def _reduce_function(self, function: FunctionType) -> Any:
        code, script = functions.code_of(function), scripts.script_of(function)
        state = functions.state_of(function, code, with_globals=not script)
        _, namespace, _, _, closure = self._function_getnewargs(function)
        self.names += [(module, "") for module in code.imports]
        if not script:
            arguments = code, namespace, None, None, closure
            return cloudpickle._make_function, arguments, state, None, None, cloudpickle._function_setstate
        self.names += [(script, name) for name in ("", *code.globals)]
        return scripts.make_function, (code, script, closure), state, None, None, scripts.fill_function

    def _reduce_sentinel(self, obj: object) -> Any:
        """A bare `object()` is only ever compared with `is`, so a copy would be of no use."""
        for name, value in list(vars(sys.modules["__main__"]).items()):
            if value is obj:
                self.names.append(("__main__", name))
                return scripts.find, ("__main__", name)
        return NotImplemented

    def _reduce_special(self, obj: Any) -> Any:
        if isinstance(obj, BaseException):
            return exceptions.reduce(obj)
        if isinstance(obj, ModuleType):
            self.names.append((obj.__name__, ""))
            return NotImplemented
        if isinstance(obj, functools.cached_property):  # it holds a lock, before Python 3.12
            return type(obj), (obj.func,), {"attrname": obj.attrname}
        return self.reduce_future(obj) if isinstance(obj, Future) else scripts.reduce_type_variable(obj)

    def reduce_future(self, future: Future[Any]) -> Any:
        return NotImplemented


_SPECIAL = (BaseException, ModuleType, Future, functools.cached_property, *scripts.TYPE_VARIABLES)


def look_up(found: object, qualname: str) -> object:
    """What has that dotted name in a module, or None."""
    for part in qualname.split("."):
        found = getattr(found, part, None)
    return found


class ResultPickler(Pickler):
    """For what goes from a worker back to the task's owner."""

    def __init__(self) -> None:
        super().__init__(blobs.snapshot)  # a result is rarely sent twice

    def by_name(self, obj: Any) -> Any:
        if not scripts.is_script(sys.modules[obj.__module__]):
            return NotImplemented
        class_id = cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS.get(obj) if isinstance(obj, type) else None
        return scripts.find, (obj.__module__, obj.__qualname__, class_id)

    def note_class(self, cls: type) -> None:
        pass  # it may well be the owner's, and later tasks bring it afresh

    def parcel(self, value: object) -> bytes:
        self.names.clear()
        return Pickler.parcel(self, value)
