"""The supervisor's side of tasks' output: from the workers' pipes to the server, within bounds."""

import codecs
import contextlib
import json
import os
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from pyqs.node.output import CLOSE, LONGEST_LINE, OPEN, RunningTask
from pyqs.wire.loop import READ, Loop
from pyqs.wire.messages import Output

_MARK = re.compile(f"{OPEN}(.*?){CLOSE}")
_OPEN_LINE_SECONDS = 0.5


class Tap:
    """Turns what comes down one pipe into `Output` records."""

    def __init__(self, stream: str, running: RunningTask) -> None:
        self.fd, self.writing_end = os.pipe()
        os.set_blocking(self.fd, False)
        self._stream, self._running = stream, running
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._unread = ""
        self._mark: list[Any] | None = None
        self._open_line: Output | None = None
        self.at_end = False

    def read(self) -> list[Output] | None:
        """None if the pipe is empty."""
        try:
            data = os.read(self.fd, 1 << 16)
        except BlockingIOError:
            return None
        self.at_end = not data
        text = self._unread + self._decode(data)
        records = self.flush()
        start = 0
        for found in _MARK.finditer(text):
            self._add(records, text[start : found.start()])
            start, self._mark = found.end(), _parse_mark(found[1])
        rest = text[start:]
        in_log_record = self._mark and self._mark[2]
        whole = 0 if in_log_record else len(rest.partition(OPEN)[0].removesuffix(OPEN[0]))
        if self.at_end or len(rest) > 16 * LONGEST_LINE:
            whole = len(rest)
        self._add(records, rest[:whole])
        self._unread = rest[whole:]
        if records and records[-1][2] != "log" and len(records[-1][3]) < LONGEST_LINE:
            task, note, stream, text = records.pop()
            lines, newline, unfinished = text.rpartition("\n")
            records += [(task, note, stream, lines + newline)] if newline else []
            self._open_line = (task, note, stream, unfinished) if unfinished else None
        return records

    @property
    def has_open_line(self) -> bool:
        return self._open_line is not None

    def flush(self) -> list[Output]:
        """The start of a line that has been kept back, in the hope that its end would follow."""
        line, self._open_line = self._open_line, None
        return [line] if line else []

    def _add(self, records: list[Output], text: str) -> None:
        if text:
            task, note, is_log = self._mark or (*self._running(), False)
            if not is_log and records and records[-1][:3] == (task, note, self._stream):
                text = records.pop()[3] + text
            records.append((task, note, "log" if is_log else self._stream, text))


def _parse_mark(text: str) -> list[Any] | None:
    with contextlib.suppress(ValueError):  # empty ends a mark; binary output may look like one by chance
        if isinstance(mark := json.loads(text or "0"), list) and len(mark) == 3:
            return mark
    return None


class FloodGate:
    """Lets through a burst of output and then a steady flow, and says how much it has cut."""

    BURST, PER_SECOND = 4_000_000, 500_000

    def __init__(self) -> None:
        self._allowance, self._at = float(self.BURST), 0.0
        self._cut = 0

    def admit(self, records: list[Output], now: float) -> list[Output]:
        self._allowance = min(self.BURST, self._allowance + (now - self._at) * self.PER_SECOND)
        self._at = now
        admitted: list[Output] = []
        for record in records:
            task, note, _, text = record
            # Once shut, it opens only with a second's worth in hand, so that output comes in readable stretches.
            if self._allowance < (self.PER_SECOND if self._cut else 0):
                if not self._cut:
                    admitted.append((task, note, "stderr", "[pyqs: too much output; some is cut here]\n"))
                self._cut += len(text)
                continue
            if self._cut:
                admitted.append((task, note, "stderr", f"[pyqs: {self._cut:,} characters were cut]\n"))
                self._cut = 0
            self._allowance -= len(text)
            admitted.append(record)
        return admitted


class Forwarder:
    def __init__(self, loop: Loop, send: Callable[[list[Output]], None]) -> None:
        self._loop, self._send = loop, send
        self._flood_gate = FloodGate()
        self._flush_is_due: set[Tap] = set()

    def watch(self, taps: list[Tap]) -> None:
        for tap in taps:
            self._loop.watch(tap.fd, READ, partial(self._read, tap))

    def finish(self, taps: list[Tap]) -> None:
        """Pass on a dead worker's last words."""
        for tap in taps:
            for _ in range(16):  # a process that has escaped the worker's group may write for ever
                if not self._read(tap):
                    break
            self._flush(tap)
            tap.at_end = True
            self._loop.watch(tap.fd, 0)
            os.close(tap.fd)

    def _read(self, tap: Tap, _events: int = READ) -> bool:
        if tap.at_end or (records := tap.read()) is None:
            return False
        self._pass_on(records)
        if tap.at_end:
            self._loop.watch(tap.fd, 0)
        if tap.has_open_line and tap not in self._flush_is_due:
            self._flush_is_due.add(tap)
            self._loop.call_later(_OPEN_LINE_SECONDS, partial(self._flush, tap))
        return True

    def _flush(self, tap: Tap) -> None:
        self._flush_is_due.discard(tap)
        self._pass_on(tap.flush())

    def _pass_on(self, records: list[Output]) -> None:
        if admitted := self._flood_gate.admit(records, self._loop.now):
            self._send(admitted)
