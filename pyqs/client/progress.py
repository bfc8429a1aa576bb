"""Showing how far a run is: a bar on a terminal or in a notebook, and an occasional plain line elsewhere."""

import contextlib
import logging
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self, TextIO

from pyqs.errors import Error

_BAR_SECONDS = 0.25
_FIRST_LINE_SECONDS, _LONGEST_LINE_SECONDS = 5.0, 60.0
_NOTEBOOK_COLUMNS = 100
_WIDEST_BAR = 40
_ERASE_LINE = "\r\x1b[K"


class Reading(NamedTuple):
    """How far a run is. What is None is not known."""

    done: int = 0
    failed: int = 0
    total: int | None = None
    rate: float = 0
    running: int | None = None
    nodes: int | None = None
    is_stuck: bool = False  # some tasks cannot start, so the rate says nothing of the end

    def describe(self, took: float | None = None) -> str:
        """In words. `took` is given once the run is over."""
        from tqdm import tqdm

        parts = [f"{self.done:,}/{self.total:,} done" if self.total else f"{self.done:,} done"]
        if self.failed:
            parts.append(f"{self.failed:,} failed")
        if took is not None:
            return f"{', '.join(parts)}, in {tqdm.format_interval(took)}"
        if self.running is not None:
            parts.append(f"{self.running:,} running")
        if self.rate:
            parts.append(describe_rate(self.rate))
            if self.total and not self.is_stuck:
                parts.append(f"{tqdm.format_interval(math.ceil((self.total - self.ended) / self.rate))} left")
        if self.nodes is not None:
            parts.append(counted(self.nodes, "node"))
        return ", ".join(parts)

    @property
    def ended(self) -> int:
        return self.done + self.failed


def describe_rate(per_second: float) -> str:
    unit, rate = ("s", per_second) if per_second >= 1 else ("min", 60 * per_second)
    unit, rate = (unit, rate) if rate >= 1 else ("h", 60 * rate)
    return f"{rate:,.{0 if rate >= 10 else 1}f}/{unit}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


class Meter:
    """Shows readings on standard error while its block runs. What is printed meanwhile goes above the bar.

    A run that is over within `quiet` seconds shows nothing. With `plain`, even a terminal gets plain lines.
    """

    def __init__(self, name: str = "", *, quiet: float = 0, plain: bool = False) -> None:
        self._prefix, self._quiet = f"{name}: " if name else "", quiet
        self._in_notebook = type(sys.stderr).__module__.startswith("ipykernel.")
        self._on_terminal = not (plain or self._in_notebook) and _is_terminal(sys.stderr)
        self._notebook_output: Any = None
        self._latest = self._in_last_line = Reading()
        self._has_shown = not quiet
        self._lock = threading.RLock()
        self._closed = threading.Event()

    def __enter__(self) -> Self:
        self._started = time.monotonic()
        self._due = self._started + (self._quiet if self._has_bar else _FIRST_LINE_SECONDS)
        if self._on_terminal:
            _terminal.enter(self)
        elif self._in_notebook:
            from IPython.display import display

            self._notebook_output = display({"text/plain": ""}, raw=True, display_id=True)  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def show(self, reading: Reading) -> None:
        """Any thread may call this, as often as it likes."""
        with self._lock:
            now, self._latest = time.monotonic(), reading
            if now < self._due or self._closed.is_set():
                return
            pause = min(now - self._started, _LONGEST_LINE_SECONDS)
            self._due = now + (_BAR_SECONDS if self._has_bar else pause)
            # A server that has had no tasks shows nothing, and a log gets no line while nothing changes.
            if self._has_bar and (reading.total or reading.ended or reading.running or not self._quiet):
                self._put(reading, None)
            elif not self._has_bar and (counts := reading._replace(rate=0)) != self._in_last_line:
                self._in_last_line = counts
                if reading.total or reading.ended or reading.running:
                    self._put(reading, None)

    def follow(self, read: Callable[[], Reading]) -> None:
        """Have a thread take readings, whenever one is due."""

        def keep_reading() -> None:
            with contextlib.suppress(Error):  # the server has gone, which is for others to report
                while not self._closed.wait(max(0, self._due - time.monotonic())):
                    self.show(read())

        threading.Thread(target=keep_reading, name="pyqs-progress", daemon=True).start()

    def close(self, last: Reading | None = None) -> None:
        """Leave one line that says how the run ended."""
        with self._lock:
            if not self._closed.is_set():
                self._closed.set()
                if self._has_shown:
                    self._put(last or self._latest, time.monotonic() - self._started)
                if self._on_terminal:
                    _terminal.leave(self)

    @property
    def _has_bar(self) -> bool:
        return self._on_terminal or self._in_notebook

    def _put(self, reading: Reading, took: float | None) -> None:
        self._has_shown = True
        words = reading.describe(took)
        with contextlib.suppress(OSError, ValueError):  # a closed stream must not cost the run
            if self._in_notebook:
                self._notebook_output.update({"text/plain": self._bar(reading, words, _NOTEBOOK_COLUMNS)}, raw=True)
            elif self._on_terminal:
                _terminal.draw(self, self._bar(reading, words, _terminal.columns), keep=took is not None)
            else:
                share = f"{100 * reading.ended // reading.total}%, " if reading.total else ""
                sys.stderr.write(f"{self._prefix or 'progress: '}{share}{words}\n")
                sys.stderr.flush()

    def _bar(self, reading: Reading, words: str, columns: int) -> str:
        from tqdm import tqdm

        if not reading.total:
            return (self._prefix + words)[:columns]
        head = f"{self._prefix}{100 * reading.ended // reading.total:3}%"
        width = min(_WIDEST_BAR, columns - len(head) - len(words) - 3)
        if width < 3:
            return f"{head} {words}"[:columns]
        narrow = "utf" not in (sys.stderr.encoding or "").lower()
        bar = tqdm.format_meter(reading.ended, reading.total, 0, width, ascii=narrow, bar_format="{bar}")
        return f"{head}|{bar}| {words}"


class _Terminal:
    """The last line of the screen, which the newest meter has whenever nobody else is writing on it."""

    def __init__(self) -> None:
        self._meters: list[Meter] = []
        self._guards: dict[str, _Guard] = {}
        self._lock = threading.RLock()
        self._bar = ""
        self._is_drawn = self._line_is_open = False

    def enter(self, meter: Meter) -> None:
        with self._lock:
            if not self._meters:
                self._screen, self._pid = sys.stderr, os.getpid()
                streams = {name: getattr(sys, name) for name in ("stdout", "stderr")}
                self._guards = {name: _Guard(stream) for name, stream in streams.items() if self._shows(stream)}
                for name, guard in self._guards.items():
                    _swap(name, guard.stream, guard)
            self._meters.append(meter)

    def leave(self, meter: Meter) -> None:
        with self._lock:
            self._meters.remove(meter)
            self._bar = ""
            if not self._meters:
                for name, guard in self._guards.items():
                    _swap(name, guard, guard.stream)

    @property
    def columns(self) -> int:
        return os.get_terminal_size(self._screen.fileno()).columns or 80

    def draw(self, meter: Meter, line: str, *, keep: bool) -> None:
        with self._lock:
            if keep:
                self._bar = ""
                self.write(self._screen, "\n" * self._line_is_open + line + "\n")
            elif meter is self._meters[-1]:
                # Filled to the edge, so that what a child process or C code prints starts on the next line.
                old, self._bar = self._bar, f"\r{line:{self.columns}}"
                if (self._bar != old or not self._is_drawn) and not self._line_is_open and self._is_ours():
                    self._screen.write(self._bar)
                    self._screen.flush()
                    self._is_drawn = True

    def write(self, stream: TextIO, text: str) -> int:
        """The bar goes and comes back in the same write as the text, so the screen is never seen without it."""
        if not (text and isinstance(text, str)):
            return stream.write(text)
        with self._lock:
            ends_line, was_drawn = text.endswith("\n"), self._is_drawn
            bar = self._bar if ends_line and self._bar and self._is_ours() else ""
            bar = bar.encode(stream.encoding, "replace").decode(stream.encoding)  # stdout may refuse what stderr takes
            stream.write(_ERASE_LINE * was_drawn + text + bar)
            self._is_drawn, self._line_is_open = bool(bar), not ends_line
            if bar or was_drawn:
                stream.flush()
            return len(text)

    def _shows(self, stream: TextIO) -> bool:
        try:
            return _is_terminal(stream) and os.path.sameopenfile(stream.fileno(), self._screen.fileno())
        except (OSError, ValueError):
            return False

    def _is_ours(self) -> bool:
        """A job in the background must not draw over the shell's prompt, nor a fork draw a bar that is out of date."""
        if os.getpid() != self._pid:
            return False
        try:
            return os.tcgetpgrp(self._screen.fileno()) == os.getpgrp()
        except OSError:  # it is not our controlling terminal, so there are no jobs on it
            return True


class _Guard:
    """Stands in for a standard stream, to keep the bar below whatever is written."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        return _terminal.write(self.stream, text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


_terminal = _Terminal()


def _is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"


def _swap(name: str, old: object, new: Any) -> None:
    """Change a standard stream, also in the logging handlers that hold on to it."""
    if getattr(sys, name) is old:
        setattr(sys, name, new)
    for logger in logging.root, *list(logging.root.manager.loggerDict.values()):
        for handler in getattr(logger, "handlers", ()):
            if vars(handler).get("stream") is old:
                handler.stream = new


class MapProgress:
    """The progress of one `map`. `status` gives the server's snapshot, for its running tasks and nodes."""

    def __init__(self, name: str, total: int | None, status: Callable[[], dict[str, Any]] | None = None) -> None:
        self._meter, self._status = Meter(name), status
        self._started = time.monotonic()
        self._reading = Reading(total=total)

    def __enter__(self) -> None:
        self._meter.__enter__().follow(self._read)

    def update(self, count: int, failed: bool, total: int | None) -> None:
        """`count` more tasks have ended. `total` is given once the input has been read to its end."""
        old = self._reading
        rate = (old.ended + count) / (time.monotonic() - self._started)
        self._reading = Reading(old.done + count * (not failed), old.failed + count * failed, total or old.total, rate)
        if self._reading.ended == total:  # the caller may never ask for the end of the results
            self._meter.close(self._reading)

    def __exit__(self, *_: object) -> None:
        self._meter.close(self._reading)

    def _read(self) -> Reading:
        if not self._status:
            return self._reading
        snapshot = self._status()
        return self._reading._replace(running=snapshot["tasks"]["running"], nodes=len(snapshot["nodes"]))
