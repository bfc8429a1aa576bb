"""A live server whose tasks wait for files, so that a test decides when each ends."""

import textwrap

from pyqs.wire.address import Address
from pyqs.wire.channel import Channel
from tests.support import wait_until

TASKS = """
import os, time

def gate(name):
    open(name + ".began", "w").close()
    while not os.path.exists(name):
        time.sleep(0.01)
    return name

def needs(name):
    if not os.path.exists(name):
        raise LookupError(f"no {name}")
    return name

def fail(number):
    half = number / 2
    raise ValueError(f"bad input {number}")
"""

DEFINITION = """\
import pyqs
from pyqs import Task
from work import fail, gate, needs

def show(server, result):
    print("result", result)

@pyqs.define_server
def main(server, args):
    add = server.queue.add
"""


def write_definition(write, body):
    write("work.py", TASKS)
    return write("server.py", DEFINITION + textwrap.indent(textwrap.dedent(body), "    "))


class Served:
    def __init__(self, body, flags, write, serve, start, folder):
        self.program = serve(write_definition(write, body), "--serve", *flags)
        self.uri, self._start, self._folder, self._nodes = self.program.uri, start, folder, []

    def node(self, *flags):
        self._nodes.append(self._start("pyqs-node", self.uri, "--patience", 1, *flags))
        return self._nodes[-1]

    def call(self, method, *args):
        with Channel(Address.parse(self.uri)) as channel:
            return channel.call(method, *args)

    def until(self, **counts):
        """The first snapshot with these counts of tasks."""

        def matching():
            snapshot = self.call("status")
            return counts.items() <= snapshot["tasks"].items() and snapshot

        return wait_until(matching, what=counts)

    def queue(self, name="tasks"):
        return next(queue for queue in self.call("status")["queues"] if queue["name"] == name)

    def open(self, gate):
        (self._folder / gate).touch()

    def stop(self):
        for began in self._folder.glob("*.began"):
            began.with_suffix("").touch()
        for program in self.program, *self._nodes:
            program.process.terminate()
            program.wait()
