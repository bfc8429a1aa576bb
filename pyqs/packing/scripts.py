"""Script modules: those that a worker cannot import, such as `__main__`, a notebook or a definition file.

A worker keeps a stand-in for each, and fills it with the globals that tasks use (see `context`).
Their functions and classes are then pickled by name, and share their globals as they do at home.
The functions here are what such pickles call when they are loaded.
"""

import sys
import typing
from collections.abc import Callable
from functools import lru_cache, reduce
from types import CodeType, FunctionType, ModuleType
from typing import Any
from weakref import WeakSet

from cloudpickle import cloudpickle

own_classes: WeakSet[type] = WeakSet()
"""Classes that this process defined and has sent away by value."""

TYPE_VARIABLES: tuple[type, ...] = (typing.TypeVar, typing.ParamSpec, typing.TypeVarTuple)
if sys.version_info >= (3, 12):
    TYPE_VARIABLES += (typing.TypeAliasType,)


def is_script(module: ModuleType | None) -> bool:
    if module is None or module.__name__.partition(".")[0] in sys.stdlib_module_names:
        return False
    spec = getattr(module, "__spec__", None)
    if module.__name__ == "__main__" or hasattr(module, "__pyqs_script__"):
        return True
    # A module that is still being imported would start its cluster again in every worker.
    return getattr(spec, "_initializing", False)


def script_of(function: FunctionType) -> str | None:
    """The name of the script module whose globals a function uses."""
    name = function.__globals__.get("__name__", "")
    module = sys.modules.get(name)
    return name if is_script(module) and vars(module) is function.__globals__ else None


def reduce_type_variable(variable: Any) -> Any:
    """These pickle by name, and a script's would not be found under it."""
    if not is_script(sys.modules.get(variable.__module__)):
        return NotImplemented
    if isinstance(variable, typing.TypeVar):
        return cloudpickle._make_typevar, cloudpickle._decompose_typevar(variable)
    if not hasattr(variable, "__value__"):
        return type(variable), (variable.__name__,)
    is_recursive = variable.__name__ in repr(variable.__value__)
    return type(variable), (variable.__name__, repr(variable.__value__) if is_recursive else variable.__value__)


def find(module: str, qualname: str, class_id: str | None = None) -> Any:
    """Unlike pickle's own look-up, this takes no import lock, and prefers the very class that was sent."""
    known = cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.get(class_id) if class_id else None
    return reduce(getattr, qualname.split("."), sys.modules[module]) if known is None else known


def make_function(code: CodeType, module: str, closure: Any) -> FunctionType:
    return FunctionType(code, vars(sys.modules[module]), closure=closure)


def fill_function(function: FunctionType, state: Any) -> None:
    builtins = function.__globals__.get("__builtins__")
    cloudpickle._function_setstate(function, state)
    if builtins is not None:
        function.__globals__["__builtins__"] = builtins


def fill_class(cls: type, state: Any) -> None:
    """A class that comes home must not be overwritten with the worker's copy."""
    if cls not in own_classes:
        cloudpickle._class_setstate(cls, state)


def make_cached(function: Callable[..., Any], maxsize: int | None, typed: bool) -> Any:
    return lru_cache(maxsize, typed)(function)


def fill_dispatcher(dispatcher: Any, registry: dict[type, Callable[..., Any]]) -> None:
    for kind, function in registry.items():
        dispatcher.register(kind, function)
