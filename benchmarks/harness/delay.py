"""A relay on loopback that holds up each HTTP request, as the distance to an object store would. Linux only.

It moves the bytes with `splice`, so that it takes little CPU time from the contenders.
"""

import contextlib
import fcntl
import multiprocessing
import os
import select
import socket
import threading
import time

_PIPE = 1 << 20


@contextlib.contextmanager
def delayed(port, seconds):
    """Gives an endpoint that leads to `port`, and is served by a process of its own."""
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        process = multiprocessing.get_context("forkserver").Process(target=_serve, args=(listener, port, seconds))
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.kill()
            process.join()


def _serve(listener, port, seconds):
    while True:
        threading.Thread(target=_relay, args=(listener.accept()[0], port, seconds), daemon=True).start()


def _relay(client, port, seconds):
    """A request begins with the client's first bytes after the server's last."""
    outlet, inlet = os.pipe()
    with contextlib.suppress(OSError):  # a user's pipes share a limit
        fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, _PIPE)
    with contextlib.suppress(OSError), client, socket.create_connection(("127.0.0.1", port)) as server:
        ends, last = {client.fileno(): server.fileno(), server.fileno(): client.fileno()}, server.fileno()
        poller = select.poll()
        for end in client, server:
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            poller.register(end, select.POLLIN)
        while count := os.splice(sender := poller.poll()[0][0], inlet, _PIPE):
            if sender == client.fileno() != last:
                time.sleep(seconds)
            last = sender
            while count:
                count -= os.splice(outlet, ends[sender], count)
    os.close(outlet)
    os.close(inlet)
