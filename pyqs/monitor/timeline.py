"""What each worker did when, in the Trace Event format that Perfetto and chrome://tracing read."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any

from pyqs.node.profiling import Span
from pyqs.wire.messages import task_label


@dataclass
class Track:
    """One worker's row."""

    node: int
    host: str
    worker: int
    spans: list[Span] = field(default_factory=list)
    clock_offset: float = float("inf")  # the server's clock less the worker's

    def compare_clocks(self, sent: float, received: float) -> None:
        """Each message errs by the time that it took, so the quickest one tells the most."""
        self.clock_offset = min(self.clock_offset, received - sent)


def write_trace(file: IO[str], tracks: Iterable[Track], origin: float) -> None:
    """`origin` is the time, on the server's clock, that is shown as 0."""
    events = (json.dumps(event) for track in tracks for event in _events(track, origin))
    file.write('{"displayTimeUnit": "ms", "traceEvents": [\n' + ",\n".join(events) + "\n]}\n")


def _events(track: Track, origin: float) -> Iterator[dict[str, Any]]:
    row = {"pid": track.node, "tid": track.worker}
    yield {"ph": "M", "name": "process_name", **row, "args": {"name": f"node {track.node} on {track.host}"}}
    yield {"ph": "M", "name": "thread_name", **row, "args": {"name": f"worker {track.worker}"}}
    shift = track.clock_offset - origin
    for number, note, start, end in track.spans:
        first, last = round((start + shift) * 1e6), round((end + shift) * 1e6)
        yield {"ph": "X", "name": task_label(number, note), "cat": "task", **row, "ts": first, "dur": last - first}
