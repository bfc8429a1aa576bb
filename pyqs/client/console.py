"""Showing the owner what its tasks print and log."""

import json
import logging
import sys
from contextlib import AbstractContextManager, nullcontext, suppress

from pyqs.wire.link import Link
from pyqs.wire.messages import Output


class Console:
    """Each line names its task and host, unless `labels` is off."""

    def __init__(self, labels: bool = True) -> None:
        self._labels = labels
        self._open_lines: dict[str, str] = {}  # by stream: the label of a line that has not ended

    def show(self, host: str, records: list[Output]) -> None:
        with _around_progress_bars():
            for number, note, stream, text in records:
                task = f"task {number}" if number else "worker"
                label = f"[{task}: {note} on {host}] " if note else f"[{task} on {host}] "
                if stream == "log":
                    if unhandled := _log(text, number, note, host):
                        self._write("stderr", label if self._labels else "", unhandled + "\n")
                else:
                    self._write(stream, label if self._labels else "", text)
            for file in sys.stdout, sys.stderr:
                with suppress(OSError, ValueError):
                    file.flush()

    def _write(self, stream: str, label: str, text: str) -> None:
        open_line = self._open_lines.pop(stream, None)
        start = "" if open_line == label else label if open_line is None else f"\n{label}"
        body, end = (text[:-1], "\n") if text.endswith("\n") else (text, "")
        if not end:
            self._open_lines[stream] = label
        with suppress(OSError, ValueError):  # a closed or narrow stream must not cost the run
            getattr(sys, stream).write(start + body.replace("\n", f"\n{label}") + end)


def _log(text: str, number: int, note: str | None, host: str) -> str | None:
    """Hand a record to the logger that it would have had here, so that the owner's set-up decides.

    With no set-up, it returns the text that `logging` would have printed, to be labelled with its task.
    """
    with suppress(ValueError):  # two processes of one task wrote long records at once
        record = logging.makeLogRecord(json.loads(text) | {"task": number, "task_note": note, "host": host})
        logger = logging.getLogger(None if record.name == "root" else record.name)
        if logger.isEnabledFor(record.levelno):
            if logger.hasHandlers() or not (fallback := logging.lastResort):
                logger.handle(record)
            elif not logger.disabled and record.levelno >= fallback.level and logger.filter(record):
                return fallback.format(record)
    return None


class LogLevelWatch:
    """Keeps the server told of our lowest log level: workers need not send what no logger here would take."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._probe = -id(self)  # a level that nobody else asks about
        self._root_cache = logging.root._cache  # type: ignore[attr-defined]
        self.check()

    def check(self) -> None:
        """Cheap enough for every task: `logging` empties this cache whenever any level is set."""
        if self._probe not in self._root_cache:
            logging.root.isEnabledFor(self._probe)
            self._link.tell("set_log_level", _lowest_log_level())


def _lowest_log_level() -> int:
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    return min(getattr(logger, "level", 0) or logging.root.level or logging.DEBUG for logger in loggers)


def _around_progress_bars() -> AbstractContextManager[object]:
    tqdm = getattr(sys.modules.get("tqdm"), "tqdm", None)  # with no import, there is no bar
    return tqdm.external_write_mode() if tqdm else nullcontext()
