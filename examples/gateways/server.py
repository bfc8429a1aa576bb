"""Jobs from any language, run as Python functions.

pyqs-server server.py --beanstalk 11300 --gearman 4730 --execute-node 2
gearman -f factorize 600851475143
"""

import pyqs


def factorize(data):
    number, factor, factors = int(data), 2, []
    while factor * factor <= number:
        if number % factor:
            factor += 1
        else:
            factors.append(factor)
            number //= factor
    line = f"{int(data)} = {' * '.join(map(str, [*factors, number]))}"
    print(line)
    return f"{line}\n".encode()


@pyqs.define_server
def main(server, args):
    server.handle("factorize", factorize)
