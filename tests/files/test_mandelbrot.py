import struct
import zlib

from tests.support import ROOT

SERVER = ROOT / "examples/mandelbrot/server.py"


def test_it_draws_the_set(start, tmp_path):
    start("pyqs-server", SERVER, "--port", 0, "--execute-node", 2, "--", "--width", 41, "--height", 21).succeed()
    picture = (tmp_path / "mandelbrot.png").read_bytes()
    assert struct.unpack(">II", picture[16:24]) == (41, 21)
    pixels = zlib.decompressobj().decompress(picture[picture.index(b"IDAT") + 4 :])
    rows = [pixels[start + 1 : start + 124] for start in range(0, len(pixels), 124)]
    assert rows == rows[::-1]  # the set is its own mirror image
    assert rows[10][60:63] == b"\0\0\0" != rows[0][:3]


def test_help_shows_its_options(start):
    assert "--iterations" in start("pyqs-server", SERVER, "--help").succeed()
