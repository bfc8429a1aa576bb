"""Reading definition files."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import AsyncGeneratorType, CoroutineType, GeneratorType, ModuleType
from typing import Any

from pyqs.errors import UsageError
from pyqs.packing.failures import user_traceback

Main = Callable[[Any, argparse.Namespace], object]


@dataclass
class Definition:
    files: list[str] = field(default_factory=list)
    main: Main | None = None
    options: dict[str, Any] = field(default_factory=dict)
    add_options: Callable[[argparse.ArgumentParser], object] | None = None

    def parser(self) -> argparse.ArgumentParser:
        """For what follows `--`."""
        names = " ".join(map(os.path.basename, self.files)).replace("%", "%%")
        parser = argparse.ArgumentParser(prog=f"pyqs-server {names} --")
        if self.add_options:
            run_users_code("the option parser failed", self.add_options, parser)
        return parser


def load(files: Sequence[str]) -> Definition:
    definition = Definition([os.path.abspath(file) for file in files])
    marked: dict[str, dict[Any, None]] = {"__pyqs_main__": {}, "__pyqs_options__": {}}
    for file in files:
        for value in list(vars(_run(file)).values()):
            for mark, found in marked.items():
                if type(value) is type(load) and mark in vars(value):
                    found[value] = None
    mains, parsers = map(list, marked.values())
    for decorator, functions in ("define_server", mains), ("option_parser", parsers):
        if len(functions) > 1:
            names = " and ".join(function.__name__ for function in functions)
            raise UsageError(f"@pyqs.{decorator} marks both {names}; keep one")
    if files and not mains:
        raise UsageError(
            f"{', '.join(files)} defines no server; mark `def main(server, args)` with @pyqs.define_server"
        )
    if mains:
        definition.main, definition.options = mains[0], mains[0].__pyqs_main__
    definition.add_options = parsers[0] if parsers else None
    return definition


def run_users_code(trouble: str, function: Callable[..., object], *args: Any) -> None:
    try:
        see_through(function(*args))
    except Exception as error:
        raise UsageError(f"{trouble}:\n{user_traceback(error)}") from None


def see_through(returned: object) -> None:
    """Calling an `async def` or a generator function runs none of its body."""
    if isinstance(returned, CoroutineType):
        import asyncio

        asyncio.run(returned)
    elif isinstance(returned, GeneratorType | AsyncGeneratorType):
        raise UsageError(
            f"{returned.__name__} has a `yield`, so it never ran; "
            "yield tasks from a function of their own, and give that to server.add_task_generator"
        )


def _run(file: str) -> ModuleType:
    """Run a file as a script module: workers get what their tasks use of it, and never run it themselves."""
    path = os.path.abspath(file)
    try:
        with open(path, "rb") as source:
            text = source.read()
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from None
    sys.path.insert(0, os.path.dirname(path))
    name = os.path.splitext(os.path.basename(path))[0].replace(".", "_")
    if getattr(sys.modules.get(name), "__file__", None) == path:
        return sys.modules[name]  # an earlier file has imported it
    if name in sys.modules or name in sys.stdlib_module_names:
        name = f"__{name}__"
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(__file__=path, __pyqs_script__=True)
    run_users_code(f"{file} does not load", lambda: exec(compile(text, path, "exec"), vars(module)))
    return module
