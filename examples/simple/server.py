from task import Sum

import pyqs


@pyqs.define_server
def main(server, args):
    def show(server, result):
        print(f"Result is {result}")

    server.queue.add(pyqs.Task(Sum(10, 20, 2), "calc", hook=show))
