"""The rules on a bench: sessions with no sockets, and a clock that the test moves."""

import heapq
import itertools
import struct
import time

from pyqs.gateways.beanstalk.broker import BeanstalkBroker
from pyqs.gateways.beanstalk.session import BeanstalkSession
from pyqs.gateways.gearman.broker import GearmanBroker
from pyqs.gateways.gearman.session import GearmanSession
from pyqs.space.space import Space
from pyqs.wire.loop import Timer
from tests.gateways.clients import request

MAX_JOB_SIZE = 100


class Bench:
    def __init__(self, job_retries=0):
        self.now, self.space = time.monotonic(), Space()
        self.tubes = BeanstalkBroker(self.space, self, MAX_JOB_SIZE)
        self.functions = GearmanBroker(self.space, self, MAX_JOB_SIZE, job_retries)
        self._timers, self._numbers = [], itertools.count()

    def call_at(self, when, action):
        heapq.heappush(self._timers, (when, next(self._numbers), timer := Timer(action)))
        return timer

    def wait(self, seconds):
        self.now += seconds
        while self._timers and self._timers[0][0] <= self.now:
            if action := heapq.heappop(self._timers)[2].action:
                action()
        self.space.advance(self.now)

    def beanstalk(self):
        return Peer(lambda peer: BeanstalkSession(self.tubes, peer))

    def gearman(self):
        return Peer(lambda peer: GearmanSession(self.functions, peer, 0, "-"))


class Peer:
    def __init__(self, open_session):
        self._sent, self.hung_up = b"", False
        self.session = open_session(self)

    def send(self, data):
        self._sent += data

    def hang_up(self):
        self.hung_up = True

    def resume(self):
        """`say` carries on."""

    def say(self, data=b""):
        """All that has been sent since the last call."""
        self.session.unread += data
        while not (self.session.blocked or self.hung_up) and self.session.unread and self.session.step():
            pass
        sent, self._sent = self._sent, b""
        return sent

    def packets(self, *sent):
        """Like `say`, with a Gearman packet in and a list of (type, payload) out."""
        data, packets = self.say(request(*sent) if sent else b""), []
        while data:
            _, kind, size = struct.unpack_from(">4sII", data)
            packets.append((kind, data[12 : 12 + size]))
            data = data[12 + size :]
        return packets
