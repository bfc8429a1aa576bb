"""What it takes to pickle a function by value, with all that depends on its code alone worked out once.

A loop that submits a lambda makes a new function each time, from the same code.
"""

import functools
import marshal
import sys
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from cloudpickle import cloudpickle

ANY_MODULE = "*"
"""Stands for the imports of code that picks its modules at run time."""

_CODES_KEPT = 1024


class Code:
    """Stands for a code object in a pickle. Unlike cloudpickle's copy, it keeps its file name for tracebacks."""

    def __init__(self, code: CodeType) -> None:
        self._code = code
        self._marshalled = marshal.dumps(code, 2)  # later versions vary with reference counts
        self.imports = sorted(_imports(code))
        self.globals: list[str] = list(cloudpickle._extract_code_globals(code))
        self._submodules: tuple[object, list[ModuleType]] = None, []

    def __reduce__(self) -> Any:
        return _load_code, (self._marshalled,)

    def submodules(self, values: list[Any]) -> list[ModuleType]:
        """Those that it reaches through the packages among `values`. Finding them walks `sys.modules`."""
        if not (packages := [value for value in values if isinstance(value, ModuleType)]):
            return []
        key, found = self._submodules
        if key != (now := (len(sys.modules), packages)):
            found = cloudpickle._find_imported_submodules(self._code, packages)
            self._submodules = now, found
        return found


_codes: dict[int, Code] = {}  # by identity, since code from two files can be equal


def code_of(function: FunctionType) -> Code:
    if not (code := _codes.get(id(function.__code__))):
        if len(_codes) >= _CODES_KEPT:
            _codes.clear()
        code = _codes[id(function.__code__)] = Code(function.__code__)
    return code


def state_of(function: FunctionType, code: Code, *, with_globals: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """In the form that cloudpickle's `_function_setstate` takes."""
    namespace = function.__globals__
    used = {name: namespace[name] for name in code.globals if name in namespace}
    cells = map(cloudpickle._get_cell_contents, function.__closure__ or ())
    return vars(function), {
        "__name__": function.__name__,
        "__qualname__": function.__qualname__,
        "__module__": function.__module__,
        "__doc__": function.__doc__,
        "__annotations__": function.__annotations__,
        "__defaults__": function.__defaults__,
        "__kwdefaults__": function.__kwdefaults__,
        "__closure__": function.__closure__,
        "__globals__": used if with_globals else {},
        "_cloudpickle_submodules": code.submodules([*used.values(), *cells]),
    }


def bind(function: Any, instance: object) -> MethodType:
    """`MethodType` itself has no name to be pickled by."""
    return MethodType(function, instance)


@functools.lru_cache(_CODES_KEPT)
def _load_code(marshalled: bytes) -> Any:
    """The same object each time, so that the interpreter's specialisation of it is not lost."""
    return marshal.loads(marshalled)


def _imports(code: CodeType) -> set[str]:
    """The modules that a function imports when it runs."""
    import dis

    found = {step.argval for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME"}
    if {"import_module", "__import__"} & set(code.co_names):
        found |= {ANY_MODULE, *(text for text in code.co_consts if isinstance(text, str))}
    return found.union(*(_imports(inner) for inner in code.co_consts if type(inner) is CodeType))
