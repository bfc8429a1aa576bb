"""What the benchmarks share: timing, tables, and the commands beside this Python."""

import statistics
import sys
import time
from pathlib import Path

BIN = Path(sys.executable).parent


def timed(action):
    """(seconds, value) of one call."""
    started = time.perf_counter()
    value = action()
    return time.perf_counter() - started, value


def median_of(rounds, measure):
    return statistics.median(measure() for _ in range(rounds))


def check(condition, what):
    """A benchmark with a wrong result has measured nothing."""
    if not condition:
        sys.exit(f"wrong result: {what}")


def figure(value):
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def table(header, rows):
    """A Markdown table."""
    lines = [header, ["---"] * len(header), *([figure(cell) for cell in row] for row in rows)]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)
