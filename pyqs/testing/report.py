"""What a test run has measured."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Measure:
    """One figure, over all tasks."""

    count: int = 0
    total: float = 0
    most: float = 0

    @property
    def mean(self) -> float:
        return self.total / self.count if self.count else 0

    def add(self, value: float) -> None:
        self.count += 1
        self.total += value
        self.most = max(self.most, value)


@dataclass
class Report:
    done: int = 0
    failed: int = 0
    was_cut_short: bool = False  # by the limit
    seconds: Measure = field(default_factory=Measure)
    call_bytes: Measure = field(default_factory=Measure)
    result_bytes: Measure = field(default_factory=Measure)
    # `run_definition` alone fills these.
    results: list[Any] = field(default_factory=list, repr=False)
    errors: list[BaseException] = field(default_factory=list)

    def count(self, failed: bool, seconds: float, call_bytes: int, result_bytes: int) -> None:
        self.seconds.add(seconds)
        self.call_bytes.add(call_bytes)
        if failed:
            self.failed += 1
        else:
            self.done += 1
            self.result_bytes.add(result_bytes)

    def __str__(self) -> str:
        ending = "; stopped at the limit" if self.was_cut_short else ""
        lines = [f"Test run: {self.done:,} done, {self.failed:,} failed{ending}"]
        if self.seconds.count:
            lines.append(f"{'per task':<10}{'mean':>10}{'most':>10}{'total':>10}")
            rows = [
                ("time", self.seconds, _time),
                ("call", self.call_bytes, _size),
                ("result", self.result_bytes, _size),
            ]
            for name, measure, show in rows:
                figures = measure.mean, measure.most, measure.total
                lines.append(f"{name:<10}" + "".join(f"{show(figure):>10}" for figure in figures))
        return "\n".join(lines)


def _time(seconds: float) -> str:
    return f"{seconds * 1000:,.2f} ms" if seconds < 1 else f"{seconds:,.2f} s"


def _size(size: float) -> str:
    for unit, scale in ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size:.0f} B"
