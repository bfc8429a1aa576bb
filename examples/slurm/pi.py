"""Estimate pi in two Slurm jobs: `python pi.py` on a login node, or `python pi.py LOGIN_NODE` from anywhere."""

import random
import sys

import pyqs

ROUNDS, THROWS = 40, 100_000


def hits(seed):
    draw = random.Random(seed).random
    return sum(draw() ** 2 + draw() ** 2 < 1 for _ in range(THROWS))


login_node = sys.argv[1] if len(sys.argv) > 1 else None
jobs = pyqs.Node(ssh=login_node, slurm={"time": "10:00", "cpus_per_task": 2}, count=2)
with pyqs.Cluster(hosts=[jobs]) as cluster:
    total = sum(cluster.map(hits, range(ROUNDS)))
print(f"pi is about {4 * total / (ROUNDS * THROWS):.2f}")
