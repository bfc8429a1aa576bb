"""The decorators of a definition file. They only mark, so a node can import a file that uses them."""

from collections.abc import Callable
from typing import Any, TypeVar, overload

M = TypeVar("M", bound=Callable[[Any, Any], object])
P = TypeVar("P", bound=Callable[[Any], object])


@overload
def define_server(main: M, /) -> M: ...
@overload
def define_server(**options: Any) -> Callable[[M], M]: ...
def define_server(main: Any = None, /, **options: Any) -> Any:
    """Marks `main(server, args)`. Options are defaults for the flags of `pyqs-server`."""

    def mark(function: M) -> M:
        vars(function)["__pyqs_main__"] = options
        return function

    return mark if main is None else mark(main)


def option_parser(function: P) -> P:
    """Marks `function(parser)`, which adds the definition's own options."""
    vars(function)["__pyqs_options__"] = True
    return function
