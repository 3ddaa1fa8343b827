"""Plain clients for TCP and HTTP."""

import errno
import socket

import httpx


def connect(address):
    host, port = address.split(":")
    return socket.create_connection((host, int(port)), timeout=30)


def echoes(connection, message=b"\x00ping"):
    connection.sendall(message)
    return connection.recv(65536) == message


def was_reset(connection):
    """Without sending or waiting. It can be true only once."""
    error = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
    return error in (errno.ECONNRESET, errno.EPIPE, errno.ECONNREFUSED)


def read_all(connection):
    return b"".join(iter(lambda: connection.recv(65536), b""))


def ask(connection, host, target="/", headers=""):
    """One request on a connection that stays open. Returns the status and the body."""
    connection.sendall(f"GET {target} HTTP/1.1\r\nHost: {host}\r\n{headers}\r\n".encode())
    reply = connection.makefile("rb")
    status = int(reply.readline().split()[1])
    fields = dict(line.lower().split(b":", 1) for line in iter(reply.readline, b"\r\n"))
    return status, reply.read(int(fields[b"content-length"]))


def client(**options):
    return httpx.Client(verify=False, **options)
