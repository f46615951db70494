"""URLs, credentials and profiles. Every client has dummy credentials and a loopback endpoint."""

import base64
import json
import logging
import os
import re
import socket
import sys
import threading
import traceback
from datetime import datetime, timezone
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from folders import ROOT
from object_store import KEY, SECRET, environment, s3, seaweed  # noqa: F401
from ports import free_port
from ranks import run_ranks

import shardkeep as sk
from shardkeep._storage.cloud_settings import settings_for
from shardkeep._storage.paths import directory_at

# ruff: noqa: F811, SIM118


@pytest.fixture
def nowhere(monkeypatch):
    pytest.importorskip("obstore")
    endpoint = f"http://127.0.0.1:{free_port()}"
    for name, value in environment(endpoint).items():
        monkeypatch.setenv(name, value)
    return endpoint


def refusal(work):
    """All that a traceback would print of the error, less the test's own lines."""
    with pytest.raises(sk.CheckpointError) as caught:
        work()
    assert type(caught.value) is sk.CheckpointError
    return "".join(traceback.format_exception(type(caught.value), caught.value.with_traceback(None), None))


def test_a_missing_bucket_and_wrong_credentials_have_their_own_messages(s3):
    for call in (lambda url, **options: sk.save({"a": 1}, url, **options), sk.read, sk.verify):
        assert "the bucket 'no-such-bucket' does not exist" in refusal(lambda: call("s3://no-such-bucket/c"))  # noqa: B023
    assert "does not exist" in refusal(lambda: sk.Checkpointer("s3://no-such-bucket").restore({}))
    for key, secret in [("wrong-key", SECRET), (KEY, "wrong-secret")]:
        options = {"access_key_id": key, "secret_access_key": secret}
        text = refusal(lambda: sk.load({}, s3.url(), storage_options=options))  # noqa: B023
        assert "refused the credentials" in text and key not in text and secret not in text


def test_a_missing_extra_is_named(nowhere, monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore.store", None)
    assert "pip install 'shardkeep[cloud]'" in refusal(lambda: sk.read("s3://bucket/c"))


@pytest.mark.clocked
def test_credentials_reach_no_log_error_or_object(s3, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("AWS_SESSION_TOKEN", "dummy-token")  # of other keys, so it must not be sent with these
    options = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
    report = sk.save({"a": 1}, s3.url(), storage_options=options)
    texts = [repr(report), repr(sk.inspect(s3.url(), storage_options=options))]
    texts += [s3.get(key).decode("latin-1") for key in s3.keys()]
    for status in ("400", "403", "503"):
        s3.proxy.fail(status)
        texts.append(refusal(lambda: directory_at(s3.url(), None, 0.5).names()))
        texts.append(refusal(lambda: sk.save({"a": 1}, s3.url(), timeout=0.5)))
        s3.proxy.heal()
    texts.append(refusal(lambda: sk.read(s3.url(), storage_options=options | {"skip_signature": SECRET})))
    assert not [text for text in [*texts, caplog.text] if KEY in text or SECRET in text or "dummy-token" in text]


@pytest.mark.parametrize(
    ("url", "options", "advice"),
    [
        ("s3://", None, "s3://bucket/prefix"),
        ("s3://key:hunter2@bucket/c", None, "no credentials"),
        ("az://box/c?sig=hunter2", None, "no credentials"),
        ("s3://bucket/a/../c", None, "'..'"),
        (Path("s3://bucket/c"), None, "not a Path"),
        ("ftp://bucket/c", None, "s3://, gs:// or az://"),
        ("s3://bucket/c", "hunter2", "must be a dict"),
        ("s3://bucket/c", {"secrett": "hunter2"}, "secrett"),
        ("s3://bucket/c", {"secret_access_key": "hunter2"}, "needs both"),
        ("s3://bucket/c", {"endpoint": "http://key:hunter2@127.0.0.1"}, "no credentials"),
        ("s3://bucket/c", {"profile": "absent"}, "'absent' is in neither"),
    ],
)
def test_bad_settings_are_explained_without_their_secrets(nowhere, url, options, advice):
    text = refusal(lambda: directory_at(url, options))
    assert advice in text and "hunter2" not in text


@pytest.fixture
def profiles(s3, tmp_path, monkeypatch):
    """The environment's keys are wrong, so only those of a profile get through."""
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, str(tmp_path / name))
    return tmp_path / "AWS_CONFIG_FILE", tmp_path / "AWS_SHARED_CREDENTIALS_FILE"


def test_profiles_give_keys_and_endpoint_in_the_order_of_aws(s3, profiles, monkeypatch):
    config, credentials = profiles
    keys, other = f"aws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n", s3.new_proxy()
    config.write_text(f"[profile lab]\nregion = us-east-1\nendpoint_url = {other.endpoint}\ns3 =\n  a = 1\n")
    credentials.write_text(f"[default]\n{keys}[lab]\n{keys}")
    sk.save({"a": 1}, s3.url(), storage_options={"profile": "lab"})
    assert "refused the credentials" in refusal(lambda: sk.read(s3.url()))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert sk.read(s3.url()) == {"a": 1} and not other.requests
    monkeypatch.setenv("AWS_PROFILE", "lab")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert sk.read(s3.url()) == {"a": 1} and other.requests


def test_a_profile_may_have_its_endpoint_in_a_services_section(s3, profiles, monkeypatch):
    general, for_s3 = s3.new_proxy(), s3.new_proxy()
    profiles[0].write_text(
        f"[profile lab]\nservices = local\nendpoint_url = {general.endpoint}\n"
        f"[services local]\ns3 =\n  endpoint_url = {for_s3.endpoint}\n"
    )
    profiles[1].write_text(f"[lab]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n")
    sk.save({"a": 1}, s3.url(), storage_options={"profile": "lab"})
    assert not for_s3.requests
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert sk.read(s3.url(), storage_options={"profile": "lab"}) == {"a": 1}
    assert for_s3.requests and not general.requests


@pytest.fixture
def offline_config(nowhere, tmp_path, monkeypatch):
    """The path of the AWS config file. Any use of the network from Python fails the test before it sends a packet."""
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", nowhere)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **options: pytest.fail(f"looked up {args}"))
    monkeypatch.setattr(socket.socket, "connect", lambda *args: pytest.fail(f"connected to {args}"))
    return tmp_path / "config"


@pytest.mark.parametrize(
    "lines", ["", "defaults_mode = auto", "sso_session = x", "role_arn = x\ncredential_source = Ec2InstanceMetadata"]
)
def test_reading_a_profile_contacts_no_host(offline_config, lines):
    offline_config.write_text(f"[profile lab]\n{lines}\n")
    assert settings_for("s3", {}).credential_provider is None
    provider = settings_for("s3", {"profile": "lab"}).credential_provider
    assert (provider is not None) == lines.startswith(("sso", "role"))


def test_keys_that_are_rotated_in_the_file_are_seen(offline_config):
    profile = "[profile lab]\naws_access_key_id = dummy\naws_secret_access_key = "
    offline_config.write_text(profile + "old")
    settings = settings_for("s3", {"profile": "lab"})
    offline_config.write_text(profile + "new")
    assert settings.credential_provider()["secret_access_key"] == "new" and "new" in settings.secrets


def test_a_missing_services_section_matters_only_without_another_endpoint(offline_config, nowhere, monkeypatch):
    offline_config.write_text("[default]\nservices = typo\n")
    assert settings_for("s3", {}).config["endpoint"] == nowhere
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert "[services typo]" in refusal(lambda: settings_for("s3", {}))


@pytest.mark.parametrize(
    ("text", "profile"),
    [
        ("[default]\nendpoint_url = {}\n[profile default]\nregion = a\n", "default"),
        ("[profile default]\nendpoint_url = {}\n[default]\nregion = a\n", "default"),
        ("[profile my dev]\nendpoint_url = {}\nregion = a\n", "my dev"),
    ],
)
def test_sections_that_botocore_drops_still_count(offline_config, nowhere, monkeypatch, text, profile):
    offline_config.write_text(text.format(nowhere))
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    config = settings_for("s3", {"profile": profile}).config
    assert config["endpoint"] == nowhere


def test_a_broken_file_matters_only_if_something_must_come_from_it(offline_config, nowhere, monkeypatch, caplog):
    offline_config.write_text("[default]\nregion = a\nregion = b\n")
    keys = {"access_key_id": KEY, "secret_access_key": SECRET}
    assert settings_for("s3", keys).config["endpoint"] == nowhere and "no AWS profile is used" in caplog.text
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert "no name is repeated" in refusal(lambda: settings_for("s3", keys))


def test_botocore_is_not_needed_without_aws_files(offline_config, nowhere, monkeypatch):
    monkeypatch.setitem(sys.modules, "botocore.session", None)
    assert settings_for("s3", {}).config["endpoint"] == nowhere


def test_the_example_of_the_page_runs(s3, profiles, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    profiles[1].write_text(f"[lab]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n")
    page = (ROOT / "docs" / "object-stores.md").read_text()
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)).replace("s3://bucket", s3.url()), {})
    assert sk.verify(s3.url("ckpt")).ok and sk.verify(s3.url("run/step-00000001")).ok


def test_a_broken_profile_is_explained(s3, profiles, monkeypatch):
    config, _ = profiles
    for text, advice in [
        ("[profile lab]\naws_access_key_id = hunter2\n", "needs aws_access_key_id and"),
        ("[profile lab]\nhunter2\n", "Check its syntax"),
    ]:
        config.write_text(text)
        message = refusal(lambda: directory_at(s3.url(), {"profile": "lab"}))
        assert advice in message and "hunter2" not in message
    config.write_text("[profile lab]\nsso_session = x\n")
    monkeypatch.setitem(sys.modules, "botocore.session", None)
    assert "pip install botocore" in refusal(lambda: directory_at(s3.url(), {"profile": "lab"}))


class Sts(BaseHTTPRequestHandler):
    """Refuses with each of the server's `codes` in turn, and then gives out the S3 server's keys."""

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        keys = f"<AccessKeyId>{KEY}</AccessKeyId><SecretAccessKey>{SECRET}</SecretAccessKey><SessionToken/>"
        body = f"<R><AssumeRoleResult><Credentials>{keys}<Expiration>2999-01-01T00:00:00Z</Expiration></Credentials>"
        status, body = 200, body + "</AssumeRoleResult></R>"
        if self.server.codes:
            status, body = 400, f"<ErrorResponse><Error><Code>{self.server.codes.pop(0)}</Code></Error></ErrorResponse>"
        self.send_response_only(status)
        self.end_headers()
        self.wfile.write(body.encode())


def test_a_role_outlasts_throttling_by_sts_and_a_denial_fails_at_once(s3, profiles, monkeypatch):
    profiles[0].write_text("[profile lab]\nrole_arn = arn:aws:iam::123456789012:role/dummy\nsource_profile = keys\n")
    profiles[1].write_text("[keys]\naws_access_key_id = dummy\naws_secret_access_key = dummy\n")
    s3.put("f", b"1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Sts) as sts:
        threading.Thread(target=sts.serve_forever, args=(0.02,), daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL_STS", f"http://127.0.0.1:{sts.server_port}")
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")  # so that the retries are not botocore's
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        try:
            sts.codes = ["AccessDenied", "Throttling", "IDPCommunicationError"]
            names = directory_at(s3.url(), {"profile": "lab"}).names
            assert "AccessDenied" in refusal(names) and len(sts.codes) == 2
            assert names() == ["f"] and not sts.codes
        finally:
            sts.shutdown()


def test_a_provider_that_is_throttled_during_an_upload_is_asked_again(s3):
    errors = [TimeoutError("slow"), RuntimeError("An error occurred (ThrottlingException) when calling")]

    def provide():
        if errors and s3.proxy.seen("POST", "uploads"):
            raise errors.pop()
        return {
            "access_key_id": KEY,
            "secret_access_key": SECRET,
            "token": None,
            "expires_at": datetime.now(timezone.utc),
        }

    weight = torch.arange(5 << 20, dtype=torch.int32)
    sk.save({"w": weight}, s3.url(), storage_options={"credential_provider": provide})
    assert not errors and torch.equal(sk.read(s3.url())["w"], weight)


def test_a_profile_may_get_its_keys_from_a_program(s3, profiles, tmp_path):
    pytest.importorskip("botocore")
    (tmp_path / "keys").write_text(json.dumps({"Version": 1, "AccessKeyId": KEY, "SecretAccessKey": SECRET}))
    profiles[0].write_text(f"[profile lab]\ncredential_process = cat {tmp_path / 'keys'}\n")
    s3.put("f", b"1")
    assert directory_at(s3.url(), {"profile": "lab"}).names() == ["f"]


@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        ("gs", {"bearer_token": "dummy"}),
        ("az", {"account_name": "dummy", "account_key": base64.b64encode(b"dummy").decode()}),
    ],
)
def test_google_and_azure_clients_are_built_for_the_endpoint(nowhere, scheme, options):
    directory = directory_at(f"{scheme}://bucket//run/", options | {"endpoint": nowhere}).child("c")
    store = directory._bucket.uploader
    assert directory.location == f"{scheme}://bucket/run/c" and nowhere in store.config.values()
    assert type(store).__name__ == {"gs": "GCSStore", "az": "AzureStore"}[scheme]


def test_a_forked_child_raises_where_obstore_would_hang(s3):
    url = s3.url()

    def job(rank):
        directory_at(url).names()
        if (child := os.fork()) == 0:
            try:
                directory_at(url).names()
            except sk.CheckpointError as error:
                os._exit(7 * ("'spawn'" in str(error)))
            os._exit(1)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert run_ranks(1, job) == [7]
