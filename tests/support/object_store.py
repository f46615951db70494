"""A real S3 server, SeaweedFS, and a loopback proxy in front of it that records requests and injects faults.

from object_store import s3, seaweed  # noqa: F401

def test_something(s3):
    sk.save(state, s3.url("ckpt"))        # the environment, which ranks inherit, points at `s3.proxy`
    s3.proxy.fail("503", method="PUT", path="rank-00002", times=3)
"""

import atexit
import contextlib
import hashlib
import hmac
import html
import http.client
import os
import re
import secrets
import shutil
import subprocess
import tempfile
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote, urlencode

import pytest
from folders import ROOT
from ports import free_port

KEY, SECRET, BUCKET = "dummy-key-id", "dummy-secret-key", "checkpoints"
NO_SERVER = "needs SeaweedFS: micromamba create -p build/seaweedfs -c conda-forge seaweedfs, or set SHARDKEEP_WEED"


def find_weed():
    beside = ROOT / "build/seaweedfs/bin/weed"
    return next(filter(None, (shutil.which(each) for each in (os.environ.get("SHARDKEEP_WEED", "weed"), beside))), None)


def environment(endpoint):
    """Dummy credentials and a loopback endpoint, so that no client looks anywhere else."""
    keys = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_REGION": "us-east-1"}
    files = {"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull}
    return keys | files | {"AWS_ENDPOINT_URL": endpoint, "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}


class Client:
    """Talks to a server's one bucket with none of the code under test."""

    def __init__(self, port):
        self.port, self.endpoint = port, f"http://127.0.0.1:{port}"

    def empty(self):
        """Make the bucket anew. That frees its space, which deleting its objects does not. A server has 16 GiB."""
        assert self.request("DELETE", "")[0] == 204
        self._wait_until_ready()

    def _wait_until_ready(self, is_running=lambda: True, log=str):
        deadline = time.monotonic() + 90
        while True:
            with contextlib.suppress(OSError, http.client.HTTPException):
                # Once it has a volume, SeaweedFS 4.18 holds all writes until it is 15 s old. No setting shortens that,
                # and its own retries overshoot by seconds, so these give up soon and start again.
                writes = (self.request("PUT", key, b"x" * 5000, patience=0.5)[0] for key in ("ready", "ready-too/f"))
                if self.request("PUT", "")[0] in (200, 409) and all(status == 200 for status in writes):
                    return
            assert is_running() and time.monotonic() < deadline, log()[-3000:]
            time.sleep(0.1)

    def request(self, method, key, body=b"", *, patience=60, **query):
        path = quote(f"/{BUCKET}/{key}".rstrip("/"))
        path += "?" * bool(query) + urlencode(sorted(query.items()), quote_via=quote)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=patience)) as connection:
            connection.request(method, path, body, _signed(method, path, body))
            response = connection.getresponse()
            return response.status, response.read()


class Seaweed(Client):
    """A server with one bucket."""

    def __init__(self, parent=None):
        self._directory = tempfile.mkdtemp(prefix="weed-", dir=parent)
        names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
        ports = {name: free_port() for name in names}
        super().__init__(ports["s3.port"])
        command = [find_weed(), "server", f"-dir={self._directory}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"]
        command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=256", "-volume.max=64", "-s3.port.iceberg=0"]
        command += [f"-{part}.localSocket={self._directory}/{part}.sock" for part in ("filer", "s3")]
        command += [
            "-master.peers=none",
            "-volume.minFreeSpace=0",
            *(f"-{name}={port}" for name, port in ports.items()),
        ]
        # The server puts these in /tmp, whatever it is told.
        self._sockets = [f"/tmp/seaweedfs-{name.replace('.port.', '-')}-{port}.sock" for name, port in ports.items()]
        self._log = Path(self._directory, "log")
        with self._log.open("wb") as log:
            settings = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET, "HOME": self._directory}
            self._process = subprocess.Popen(command, env=settings, cwd=self._directory, stdout=log, stderr=log)
        try:
            self._wait_until_ready(lambda: self._process.poll() is None, self._log.read_text)
        except BaseException:
            self.close()
            raise

    def close(self):
        self._process.kill()
        self._process.wait()
        for path in self._sockets:
            Path(path).unlink(missing_ok=True)
        shutil.rmtree(self._directory, ignore_errors=True)


@dataclass
class Request:
    method: str  # LIST for a listing, COPY for a server-side copy, DELETE also for a bulk one
    path: str  # with the query, unquoted
    received: int  # bytes of the request's body
    sent: int = 0  # and of the answer's
    fault: str = ""


@dataclass
class Rule:
    fault: str
    method: str
    path: str
    times: float
    after: int
    hits: int = 0


class Proxy:
    def __init__(self, port):
        self.requests, self._rules = [], []
        self._lock, self._healed = threading.Lock(), threading.Event()
        handler = type("Handler", (_Handler,), {"proxy": self, "upstream_port": port})
        self._server = _Server(("127.0.0.1", 0), handler)
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def fail(self, fault, *, method=".*", path="", times=float("inf"), after=0):
        """Spoil `times` of the requests that match the two patterns, once `after` of them have passed.

        A fault is a status such as "503", or one with a code, such as "400 BadDigest"; "stall", until `heal`; "cut",
        before the server sees the request; "lose", which cuts the answer halfway, after the server has acted; or
        "unconditional", which drops If-None-Match.
        """
        self._rules.append(Rule(fault, method, path, times, after))
        return self._rules[-1]

    def heal(self):
        """Drop all rules. Stalled requests go on to the server."""
        self._rules = []
        healed, self._healed = self._healed, threading.Event()
        healed.set()

    def seen(self, method=".*", path=""):
        return [each for each in self.requests if re.fullmatch(method, each.method) and re.search(path, each.path)]

    def _admit(self, request):
        with self._lock:
            self.requests.append(request)
            for rule in self._rules:
                if re.fullmatch(rule.method, request.method) and re.search(rule.path, request.path):
                    if rule.after:
                        rule.after -= 1
                    elif rule.hits < rule.times:
                        rule.hits += 1
                        request.fault = rule.fault
                        break
            return self._healed

    def close(self):
        self.heal()
        self._server.shutdown()
        self._server.server_close()


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, address):
        """Clients that time out or are killed hang up at any moment."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        length = int(self.headers.get("Content-Length", 0))
        body, method = self.rfile.read(length), self.command
        if "list-type=" in self.path:
            method = "LIST"
        elif "x-amz-copy-source" in self.headers:
            method = "COPY"
        elif "?delete" in self.path:
            method = "DELETE"
        request = Request(method, unquote(self.path), len(body))
        healed = self.proxy._admit(request)
        if request.fault == "cut" or len(body) < length:
            self.close_connection = True
        elif request.fault[:3].isdigit():
            # As S3 does, the answer echoes what the request was signed with.
            status, _, code = request.fault.partition(" ")
            code = code or {"503": "SlowDown", "403": "AccessDenied", "501": "NotImplemented"}.get(status, "Injected")
            echo = f"{self.headers['Authorization']} {self.headers['x-amz-security-token']}"
            data = f"<Error><Code>{code}</Code><Message>{echo}</Message></Error>".encode()
            self._answer(request, int(status), [("Content-Length", len(data)), ("ETag", '"0"')], data)
        else:
            if request.fault == "stall":
                healed.wait()
            self._forward(request, body)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = relay

    def _forward(self, request, body):
        headers = dict(self.headers)
        if request.fault == "unconditional":
            headers = _signed(self.command, self.path, body)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.upstream_port)) as upstream:
            upstream.request(self.command, self.path, body, headers)
            response = upstream.getresponse()
            data = response.read()
        kept = [(name, value) for name, value in response.getheaders() if name.lower() != "transfer-encoding"]
        if response.getheader("Content-Length") is None:
            kept.append(("Content-Length", len(data)))
        if request.fault == "lose":
            self.close_connection = True
            data = data[: len(data) // 2]
            if not data:
                return
        self._answer(request, response.status, kept, data)

    def _answer(self, request, status, headers, data):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            request.sent = len(data)
            self.wfile.write(data)


def _signed(method, target, body):
    """The headers of Signature Version 4. The query is sorted and quoted already."""
    now, digest = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime()), hashlib.sha256(body).hexdigest()
    headers = {"host": "127.0.0.1", "x-amz-content-sha256": digest, "x-amz-date": now}
    scope, names = f"{now[:8]}/us-east-1/s3/aws4_request", ";".join(headers)
    lines = [method, *target.partition("?")[::2], *(f"{n}:{v}" for n, v in headers.items()), "", names, digest]
    text = "\n".join(["AWS4-HMAC-SHA256", now, scope, hashlib.sha256("\n".join(lines).encode()).hexdigest()])
    key = f"AWS4{SECRET}".encode()
    for part in [*scope.split("/"), text]:
        key = hmac.digest(key, part.encode(), "sha256")
    proof = f"AWS4-HMAC-SHA256 Credential={KEY}/{scope}, SignedHeaders={names}, Signature={key.hex()}"
    return headers | {"authorization": proof}


class S3:
    """One test's prefix in the bucket. `keys`, `get`, `put`, `delete` and `uploads` bypass the proxy."""

    def __init__(self, server):
        self.server, self.prefix = server, secrets.token_hex(6)
        self._proxies = []
        self.proxy = self.new_proxy()

    def new_proxy(self):
        """For one rank: pass `storage_options={"endpoint": proxy.endpoint}` there."""
        self._proxies.append(Proxy(self.server.port))
        return self._proxies[-1]

    def url(self, name=""):
        return f"s3://{BUCKET}/{self.prefix}/{name}".rstrip("/")

    def _listing(self, name, **query):
        status, body = self.server.request("GET", "", prefix=f"{self.prefix}/{name}", **query)
        assert status == 200, body
        keys = [html.unescape(key) for key in re.findall("<Key>(.*?)</Key>", body.decode())]
        return sorted(key.removeprefix(f"{self.prefix}/") for key in keys if not key.endswith("/"))

    def keys(self, name=""):
        return self._listing(name, **{"list-type": 2})

    def uploads(self):
        """The multipart uploads that were neither completed nor aborted."""
        return self._listing("", uploads="")

    def get(self, name):
        status, body = self.server.request("GET", f"{self.prefix}/{name}")
        assert status == 200, body
        return body

    def put(self, name, data):
        assert self.server.request("PUT", f"{self.prefix}/{name}", data)[0] == 200

    def delete(self, name):
        assert self.server.request("DELETE", f"{self.prefix}/{name}")[0] == 204

    def close(self):
        for proxy in self._proxies:
            proxy.close()


_server = []


@pytest.fixture(scope="session")
def seaweed():
    """Each module that imports this fixture has a copy of it, and they share one server."""
    pytest.importorskip("obstore")
    if not find_weed():
        pytest.skip(NO_SERVER)
    if not _server:
        _server.append(Seaweed())
        atexit.register(_server[0].close)
    return _server[0]


@pytest.fixture
def s3(seaweed, monkeypatch):
    with contextlib.closing(S3(seaweed)) as store:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in environment(store.proxy.endpoint).items():
            monkeypatch.setenv(name, value)
        yield store
