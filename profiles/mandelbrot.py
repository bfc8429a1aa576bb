"""A worked profile run: where the time of examples/mandelbrot goes, and what profiling itself costs.

python profiles/mandelbrot.py [--processes N] [--rounds N] [--keep DIR]
"""

import argparse
import json
import pstats
import subprocess
import tempfile
from pathlib import Path

from harness import BIN, check, median_of, table, timed

DEFINITION = Path(__file__).resolve().parent.parent / "examples/mandelbrot/server.py"
WIDTH, HEIGHT, TASKS = 400, 320, 40


def draw(folder, *flags):
    """(the picture, what pyqs said)."""
    picture = folder / "picture.png"
    picture.unlink(missing_ok=True)
    words = [DEFINITION, "--no-journal", "--no-progress", *flags, "--", "--width", WIDTH, "--height", HEIGHT]
    command = [BIN / "pyqs-server", *map(str, words), "--output", picture]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    check(run.returncode == 0, run.stderr)
    return picture.read_bytes(), run.stderr


def check_profile(folder):
    """Merging must have lost no call, and counted none twice."""
    for file in folder.glob("*.pstats"):
        calls = {name: row[1] for (_, _, name), row in pstats.Stats(str(file)).stats.items()}
        check((calls["draw"], calls["_colour"]) == (TASKS, WIDTH * HEIGHT), f"the calls in {file.name}")
        events = json.loads(file.with_suffix(".trace.json").read_text())["traceEvents"]
        check(sum(event["ph"] == "X" for event in events) == TASKS, f"the timeline of {file.name}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="where to leave the worked run's files")
    options = parser.parse_args()
    live = ["--port", 0, "--execute-node", options.processes]

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        expected, report = draw(folder, *live, "--profile-to", (options.keep or folder).resolve())
        print(report)

        def seconds(*flags):
            elapsed, (picture, _) = timed(lambda: draw(folder, *flags))
            check(picture == expected, f"the picture of {flags}")
            return elapsed

        rows = [
            [label, *(median_of(options.rounds, lambda f=flags: seconds(*f)) for flags in (mode, [*mode, "--profile"]))]
            for label, mode in [("--test", ["--test"]), (f"--execute-node {options.processes}", live)]
        ]
        check_profile(folder)
    print(table(["run", "seconds", "with --profile"], rows))


if __name__ == "__main__":
    main()
