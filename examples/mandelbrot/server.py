"""Draws the Mandelbrot set, a band of rows to a task.

pyqs-execute execute.py -- --centre=-0.745+0.113j --span 0.01 --iterations 1000
"""

from functools import partial
from pathlib import Path

from mandelbrot import View, png

import pyqs

ROWS_PER_TASK = 8


def count(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


@pyqs.option_parser
def options(parser):
    add = parser.add_argument
    add("--centre", type=complex, default=-0.7 + 0j, help="the middle of the picture, as in --centre=-0.7+0j")
    add("--span", type=float, default=3.2, help="how much of the real axis it shows (%(default)s)")
    add("--width", type=count, default=800, help="in pixels (%(default)s)")
    add("--height", type=count, default=600, help="in pixels (%(default)s)")
    add("--iterations", type=count, default=200, help="steps before a point counts as inside (%(default)s)")
    add("--output", type=Path, default="mandelbrot.png", help="(%(default)s)")


@pyqs.define_server
def main(server, args):
    view = View(args.centre, args.span, args.width, args.height, args.iterations)
    rows = {}

    def keep(band, server, drawn):
        rows.update(zip(band, drawn, strict=True))

    def save(server):
        if len(rows) == view.height:  # a failed task has been reported already
            args.output.write_bytes(png([rows[y] for y in range(view.height)]))
            print(f"Wrote {args.output}")

    for top in range(0, view.height, ROWS_PER_TASK):
        band = range(top, min(top + ROWS_PER_TASK, view.height))
        server.queue.add(pyqs.Task(view, "draw", args=[band], hook=partial(keep, band), note=f"rows from {top}"))
    server.add_hook("finish", save)
