"""The race: pyqs beside its peers, each in a process of its own, with every result checked.

python profiles/race.py                   # all, and write docs/race.md and docs/race.png
python profiles/race.py pyqs Ray          # some, and only print

This imports next to nothing at the top, so that each library pays for all of its own imports.
"""

import os
import sys
import time

from racers import RACERS, WORKERS

# (title, whether more is better)
MEASURES = {
    "start": ("import to first result, ms", False),
    "memory": ("idle memory (PSS), MB", False),
    "round_trip": ("one task there and back, ms", False),
    "submit": ("submit, empty tasks a second", True),
    "map": ("map, empty tasks a second", True),
    "busy": ("1 ms tasks, % of workers' time", True),
    "uneven": ("uneven map, % of ideal time", False),
    "chain": ("chain of 1,000 tasks, ms", False),
    "tree": ("tree of 1,023 tasks, ms", False),
}
ROUNDS = 5


def echo(value):
    return value


def add(a, b):
    return a + b


def spin(seconds):
    import time

    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass
    return seconds


def first_result(name):
    started = time.perf_counter()
    racer = RACERS[name]()
    if racer.result(racer.submit(echo, 1)) != 1:
        sys.exit("wrong first result")
    return racer, 1000 * (time.perf_counter() - started)


def measure(name):
    racer, _ = first_result(name)
    racer.map(spin, [0.1] * 2 * WORKERS)  # so that both workers are up
    figures = {"memory": memory()}

    from harness import check, median_of, timed

    def seconds(action, expected):
        elapsed, results = timed(action)
        check(results == expected, f"{name} in {action}")
        return elapsed

    def rate(count, action):
        items = list(range(int(count * racer.scale)))
        return median_of(ROUNDS, lambda: len(items) / seconds(lambda: action(items), items))

    def submit_all(function, items):
        return racer.gather([racer.submit(function, item) for item in items])

    def chain():
        link = 0
        for _ in range(1000):
            link = racer.submit(add, link, 1)
        return racer.result(link)

    def tree():
        level = list(range(1024))
        while len(level) > 1:
            level = [racer.submit(add, a, b) for a, b in zip(level[::2], level[1::2], strict=True)]
        return racer.result(level[0])

    figures["round_trip"] = 1000 / rate(3000, lambda items: [racer.result(racer.submit(echo, n)) for n in items])
    figures["submit"] = rate(50_000, lambda items: submit_all(echo, items))
    figures["map"] = rate(2_000_000 if racer.scale == 1 else 50_000, lambda items: racer.map(echo, items))
    short = [0.001] * 3000
    figures["busy"] = 100 * sum(short) / WORKERS / median_of(3, lambda: seconds(lambda: submit_all(spin, short), short))
    uneven = [0] * 1000 + [0.5] * 4
    ideal = sum(uneven) / WORKERS
    figures["uneven"] = 100 * median_of(3, lambda: seconds(lambda: racer.map(spin, uneven), uneven)) / ideal
    if name in ("pyqs", "Dask", "Ray", "Parsl"):  # the others have no dependencies
        rounds = 1 if name in ("Dask", "Parsl") else ROUNDS
        figures["chain"] = 1000 * median_of(rounds, lambda: seconds(chain, 1000))
        figures["tree"] = 1000 * median_of(rounds, lambda: seconds(tree, sum(range(1024))))
    racer.close()
    return figures


def memory():
    """Of this process and all below it, counted by a helper so that no import of ours adds to it."""
    count = (
        "import os, psutil; top = psutil.Process(os.getppid());"
        "print(sum(p.memory_full_info().pss for p in [top, *top.children(True)] if p.pid != os.getpid()))"
    )
    import subprocess

    return int(subprocess.check_output([sys.executable, "-c", count])) / 1e6


def in_own_process(*arguments):
    import ast
    import subprocess

    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])  # Parsl starts commands by name
    output = subprocess.check_output([sys.executable, __file__, *arguments], env=os.environ | {"PATH": path})
    return ast.literal_eval(output.splitlines()[-1].decode())


def chart(results, path):
    import matplotlib

    matplotlib.use("Agg")
    from harness import figure
    from matplotlib import pyplot

    shown = ["submit", "map", "round_trip", "start", "busy", "uneven"]
    page, grid = pyplot.subplots(2, 3, figsize=(12, 5), sharey=True, layout="constrained")
    for axes, key in zip(grid.flat, shown, strict=True):
        title, more_is_better = MEASURES[key]
        values = [figures[key] for figures in results.values()]
        bars = axes.barh(list(results), values, color=["#1f6feb" if name == "pyqs" else "#afb8c1" for name in results])
        axes.bar_label(bars, [figure(value) for value in values], padding=3, fontsize=9)
        axes.set_title(f"{title}\n({'more' if more_is_better else 'less'} is better)", fontsize=10, loc="left")
        axes.set(xticks=[], xlim=(0, 1.25 * max(values)))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    grid.flat[0].invert_yaxis()
    page.savefig(path, dpi=110)


def main(names):
    import statistics

    from harness import table, use_scratch_home

    use_scratch_home()
    results = {}
    for name in names or RACERS:
        starts = [in_own_process("--start", name) for _ in range(9 if RACERS[name].scale > 0.1 else 1)]
        results[name] = in_own_process("--measure", name) | {"start": statistics.median(starts)}
    rows = [[title, *(each.get(key, "") for each in results.values())] for key, (title, _) in MEASURES.items()]
    text = table(["", *results], rows)
    print(text)
    if not names:
        docs = os.path.join(os.path.dirname(os.path.abspath(__file__)), "..", "docs")
        with open(os.path.join(docs, "race.md"), "w") as file:
            file.write("# The race\n\nWritten by `profiles/race.py`; [Performance](performance.md) has the method.\n")
            file.write(f"\n{text}\n")
        chart(results, os.path.join(docs, "race.png"))


if __name__ == "__main__":
    match sys.argv[1:]:
        case "--start", name:
            racer, milliseconds = first_result(name)
            racer.close()
            print(milliseconds)
        case "--measure", name:
            print(measure(name))
        case names:
            main(names)
