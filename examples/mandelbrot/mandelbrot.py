"""The computation, and the picture made of it. Nothing here knows about pyqs."""

import math
import struct
import zlib
from dataclasses import dataclass


@dataclass(frozen=True)
class View:
    centre: complex
    span: float  # of the real axis
    width: int
    height: int
    iterations: int

    def draw(self, rows):
        """Those rows of the picture, each as RGB bytes."""
        return [b"".join(self._colour(x, y) for x in range(self.width)) for y in rows]

    def _colour(self, x, y):
        c = self.centre + complex(x + 0.5 - self.width / 2, self.height / 2 - y - 0.5) * self.span / self.width
        z = 0j
        for step in range(self.iterations):
            z = z * z + c
            if abs(z) > 256:
                smooth = step + 4 - math.log2(math.log(abs(z)))  # a fraction of a step, so that no bands show
                return bytes(int(128 + 127 * math.cos(3 + 0.15 * smooth + shift)) for shift in (0, 0.6, 1))
        return b"\0\0\0"


def png(rows):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", len(rows[0]) // 3, len(rows), 8, 2, 0, 0, 0)  # 8-bit RGB
    pixels = zlib.compress(b"".join(b"\0" + row for row in rows))  # each row starts with its filter: none
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")
