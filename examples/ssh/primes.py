"""Count primes on SSH hosts that have nothing installed but Python: python primes.py lab1 me@lab2:2222"""

import collections
import math
import socket
import sys

import pyqs

STEP = 10_000


def count_primes(start):
    numbers = range(max(2, start), start + STEP)
    count = sum(all(number % divisor for divisor in range(2, math.isqrt(number) + 1)) for number in numbers)
    return socket.gethostname(), count


hosts = sys.argv[1:] or sys.exit(__doc__)
found = collections.Counter()
with pyqs.Cluster(hosts=hosts) as cluster:
    for host, count in cluster.map(count_primes, range(0, 200_000, STEP)):
        found[host] += count
for host, count in found.items():
    print(f"{host} found {count}")
print(f"There are {found.total()} primes below 200000")
