"""What a node is told when it starts."""

import json
import os
from dataclasses import asdict, dataclass, field

from pyqs.config import PATIENCE


@dataclass
class NodeSettings:
    uri: str
    key: str | None = None  # the path of the key; None is the user's own. Unix sockets need none
    processes: int | None = None  # None: every usable core
    load: list[str] = field(default_factory=list)  # files on the node's host that each worker imports first
    groups: list[str] = field(default_factory=list)
    loadavg: float | None = None
    gpus: int | list[str] | None = None  # a count or ids; None: those in CUDA_VISIBLE_DEVICES
    patience: float = PATIENCE  # seconds for which it tries to reach a server
    host: str | None = None  # its name in messages; None: the host's own
    id: str = field(default_factory=lambda: os.urandom(8).hex())  # how the server and a launcher know it
    path: list[str] = field(default_factory=list)  # replaces the workers' `sys.path` if given
    lifeline: bool = False  # end when standard input does
    leftovers: list[str] = field(default_factory=list)  # folders to remove if the lifeline is cut

    def to_line(self) -> bytes:
        return json.dumps(asdict(self)).encode() + b"\n"

    @classmethod
    def from_line(cls, line: bytes) -> "NodeSettings":
        return cls(**json.loads(line))
