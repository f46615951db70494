"""What obstore's clients for S3, Google and Azure make of each answer, from a loopback server that follows a script."""

import base64
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from object_store import environment

from shardkeep import CheckpointError
from shardkeep._storage.cloud_errors import diagnose
from shardkeep._storage.paths import directory_at

CREDENTIALS = {
    "s3": {},
    "gs": {"bearer_token": "dummy"},
    "az": {"account_name": "dummy", "account_key": base64.b64encode(b"dummy").decode()},
}
S3_CODES = {403: "AccessDenied", 404: "NoSuchKey", 503: "SlowDown"}


class Scripted(BaseHTTPRequestHandler):
    """Gives the server's `statuses` in turn. In a batch of deletes, the status is the key's."""

    protocol_version = "HTTP/1.1"

    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.headers.append(self.headers)
        status, _, code = str(self.server.statuses.pop(0)).partition(" ")
        status, body, kind = int(status), f"<Error><Code>{code}</Code></Error>" * bool(code), "application/xml"
        if self.path.endswith("comp=batch"):
            part = f"Content-Type: application/http\r\nContent-ID: 0\r\n\r\nHTTP/1.1 {status} Reason\r\nx: y\r\n\r\n"
            status, body, kind = 202, f"--b\r\n{part}\r\n--b--\r\n", "multipart/mixed; boundary=b"
        elif self.path.endswith("?delete"):
            failure = f"<Error><Key>f</Key><Code>{S3_CODES.get(status)}</Code><Message>No</Message></Error>"
            status, body = 200, f"<DeleteResult>{failure}</DeleteResult>"
        self.send_response_only(status)
        for name, value in {"Content-Type": kind, "Content-Length": len(body), "ETag": '"0"'}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = answer


@pytest.fixture(params=CREDENTIALS)
def scripted(request, monkeypatch):
    """A directory, and the server behind it. The script must be used up."""
    pytest.importorskip("obstore")
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.statuses, server.headers, endpoint = [], [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        for name, value in environment(endpoint).items():
            monkeypatch.setenv(name, value)
        yield directory_at(f"{request.param}://bucket", CREDENTIALS[request.param] | {"endpoint": endpoint}, 30), server
        server.shutdown()
    assert not server.statuses


def test_an_absent_object_is_no_error(scripted):
    directory, server = scripted
    server.statuses += [404, 404, 404]
    assert (directory.size("f"), directory.read("f", 9)) == (None, None)
    directory.remove_file("f")


def test_a_throttled_delete_is_repeated_and_a_refused_one_is_explained(scripted):
    directory, server = scripted
    server.statuses += [503, 503, 403]
    with pytest.raises(CheckpointError, match="Cannot remove .*/f: access was denied"):
        directory.remove_file("f")


def test_every_code_that_botocore_retries_is_retried(scripted):
    from botocore.retries import standard

    directory, server = scripted
    codes = [
        *standard.TransientRetryableChecker._TRANSIENT_ERROR_CODES,
        *standard.ThrottledRetryableChecker._THROTTLED_ERROR_CODES,
        *("BadDigest", "IDPCommunicationError"),  # from its legacy rules for S3 and STS
    ]
    for code in codes:
        error = Exception(f"Server returned non-2xx status code: 400 Bad Request: <Error><Code>{code}</Code></Error>")
        assert diagnose(error, "s3", "bucket", [], True).transient, code
    server.statuses += ["400 Throttling", 404]
    assert directory.read("f", 9) is None


@pytest.mark.parametrize("taken", [409, 412])
def test_a_create_is_conditional_and_outlasts_a_conflict(scripted, taken):
    directory, server = scripted
    server.statuses += [404, "409 ConditionalRequestConflict", "409 OperationAborted", 429, 200, taken, taken]
    assert directory.publish("f", b"1") and not directory.publish("f", b"2")
    for headers in server.headers[1:]:
        assert headers["If-None-Match"] == "*" or headers["x-goog-if-generation-match"] == "0"


@pytest.mark.parametrize(
    ("failure", "had_credentials", "repeated"),
    [
        ("Server returned non-2xx status code: 429 Too Many Requests: ", False, True),
        ("HTTP error: error sending request", True, True),
        ("HTTP error: error sending request", False, False),
        ("Server returned non-2xx status code: 404 Not Found: ", True, False),
    ],
)
def test_a_busy_metadata_service_is_not_taken_for_missing_credentials(failure, had_credentials, repeated):
    error = Exception(f"Generic S3 error: Error performing PUT http://127.0.0.1/latest/api/token in 1ms - {failure}")
    fault = diagnose(error, "s3", "bucket", [], had_credentials)
    assert (fault.transient, fault.status) == (repeated, 0)  # a status would pass for the object's
    assert re.search("is busy" if repeated else "no credentials", fault.cause)
