"""Branch and bound for the knapsack problem: python examples/knapsack/search.py

Each task searches the packings that start with one choice of the first items. The best value so far is a
tuple in the space, so a good packing that one task finds cuts short the searches of all the others.
"""

import itertools
import random

import pyqs

rng = random.Random(1)
weights = [rng.randint(20, 400) for _ in range(44)]
# (value, weight), best value for weight first
ITEMS = tuple(sorted(((weight + 40, weight) for weight in weights), key=lambda item: -item[0] / item[1]))
CAPACITY = sum(weights) // 2
SPLIT = 5


def upper_bound(index, value, room):
    """The value if the rest could be packed in fractions."""
    for worth, weight in ITEMS[index:]:
        if weight > room:
            return value + worth * room // weight
        value, room = value + worth, room - weight
    return value


def exchange_best(space, ours):
    """Tell the others our best value, and learn theirs.

    The better tuple is written before the worse ones are taken, so a task that is killed leaves a bound behind.
    """
    values = [value for _, value in space.read_all(("best", int))]
    if ours > max(values):
        space.write(("best", ours))
        for value in values:
            try:
                space.take(("best", value), timeout=0)
            except TimeoutError:
                continue  # another task has taken it
    return max(ours, *values)


def search(choices):
    space = pyqs.current().space
    packed = list(itertools.compress(ITEMS, choices))
    stack = [(len(choices), sum(value for value, _ in packed), CAPACITY - sum(weight for _, weight in packed))]
    best = steps = 0
    while stack:
        if steps % 2000 == 0:
            best = exchange_best(space, best)
        steps += 1
        index, value, room = stack.pop()
        best = max(best, value) if room >= 0 else best
        if room >= 0 and index < len(ITEMS) and upper_bound(index, value, room) > best:
            worth, weight = ITEMS[index]
            stack += [(index + 1, value, room), (index + 1, value + worth, room - weight)]
    exchange_best(space, best)
    return steps


with pyqs.Cluster() as cluster:
    cluster.space.write(("best", 0))
    steps = sum(cluster.map(search, itertools.product([1, 0], repeat=SPLIT)))
    print(f"The best packing is worth {exchange_best(cluster.space, 0)}; finding it took {steps:,} steps")
