"""A ProxyCommand: joins standard input and output to a loopback port of the namespace that it runs in."""

import os
import socket
import sys
import threading

sock = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def copy(read, write):
    try:
        while data := read(65536):
            write(data)
    finally:
        os._exit(0)


threading.Thread(target=copy, args=[lambda size: os.read(0, size), sock.sendall]).start()
copy(sock.recv, lambda data: (sys.stdout.buffer.write(data), sys.stdout.buffer.flush()))
