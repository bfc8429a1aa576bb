"""Plain clients that show exactly what a server sent. They share no code with pyqs."""

import socket
import struct

CAN_DO, CANT_DO, RESET_ABILITIES, PRE_SLEEP, NOOP, SUBMIT_JOB, JOB_CREATED = 1, 2, 3, 4, 6, 7, 8
GRAB_JOB, NO_JOB, JOB_ASSIGN, WORK_STATUS, WORK_COMPLETE, WORK_FAIL, GET_STATUS = range(9, 16)
ECHO_REQ, ECHO_RES, SUBMIT_JOB_BG, ERROR, STATUS_RES, SUBMIT_JOB_HIGH, SET_CLIENT_ID = range(16, 23)
CAN_DO_TIMEOUT, WORK_EXCEPTION, OPTION_REQ, OPTION_RES, WORK_DATA, WORK_WARNING = 23, 25, 26, 27, 28, 29
GRAB_JOB_UNIQ, JOB_ASSIGN_UNIQ, SUBMIT_JOB_HIGH_BG, SUBMIT_JOB_LOW, SUBMIT_JOB_LOW_BG = range(30, 35)
SUBMIT_JOB_EPOCH, SUBMIT_REDUCE_JOB, SUBMIT_REDUCE_JOB_BG, GRAB_JOB_ALL, JOB_ASSIGN_ALL = range(36, 41)
GET_STATUS_UNIQUE = 41


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


def listens(port):
    with socket.socket() as sock:
        return sock.connect_ex(("127.0.0.1", port)) == 0


def request(kind, *arguments):
    payload = b"\0".join(arguments)
    return struct.pack(">4sII", b"\0REQ", kind, len(payload)) + payload


def put(body, priority=0, delay=0, ttr=100):
    return b"put %d %d %d %d\r\n%b\r\n" % (priority, delay, ttr, len(body), body)


class Client:
    def __init__(self, port):
        self.sock = socket.create_connection(("127.0.0.1", port), timeout=30)
        self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.input = self.sock.makefile("rb")

    def leave(self):
        """Close, and return what was unread once the server has closed its side too."""
        self.sock.shutdown(socket.SHUT_WR)
        rest = self.input.read()
        self.close()
        return rest

    def close(self):
        self.input.close()
        self.sock.close()


class Beanstalk(Client):
    def ask(self, command):
        self.sock.sendall(command if command.endswith(b"\r\n") else command + b"\r\n")
        return self.reply()

    def reply(self):
        line = self.input.readline()
        if line.startswith((b"OK ", b"FOUND ", b"RESERVED ")):
            line += self.input.read(int(line.split()[-1]) + 2)
        return line.removesuffix(b"\r\n")

    def stats(self, command=b"stats"):
        reply = self.ask(command)
        assert reply.startswith(b"OK "), reply
        return parse_stats(reply)


def parse_stats(reply):
    return dict(line.split(": ", 1) for line in reply.decode().splitlines()[2:])


class Gearman(Client):
    def send(self, kind, *arguments):
        self.sock.sendall(request(kind, *arguments))

    def reply(self):
        magic, kind, size = struct.unpack(">4sII", self.input.read(12))
        assert magic == b"\0RES"
        return kind, self.input.read(size)

    def ask(self, kind, *arguments):
        self.send(kind, *arguments)
        return self.reply()

    def submit(self, function, data, kind=SUBMIT_JOB_BG, unique=b""):
        answer, handle = self.ask(kind, function, unique, data)
        assert answer == JOB_CREATED, handle
        return handle

    def grab(self):
        """(handle, function, data), or None."""
        kind, payload = self.ask(GRAB_JOB)
        assert kind in (JOB_ASSIGN, NO_JOB), (kind, payload)
        return tuple(payload.split(b"\0", 2)) if kind == JOB_ASSIGN else None

    def pending(self):
        """Every packet that the server has sent so far."""
        self.send(ECHO_REQ, b"mark")
        return list(iter(self.reply, (ECHO_RES, b"mark")))

    def command(self, line):
        self.sock.sendall(line + b"\r\n")
        return self.input.readline()

    def rows(self, line):
        self.sock.sendall(line + b"\r\n")
        return [row.removesuffix(b"\n") for row in iter(self.input.readline, b".\n")]
