"""Ports for servers that cannot be handed a listening socket."""

import contextlib
import secrets
import socket

_given = set()


def free_port():
    """Below the range that the kernel hands out, or any new connection could take it before its server starts."""
    while True:
        if (port := 10000 + secrets.randbelow(20000)) not in _given:
            with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
                _given.add(port)
                return port
