"""Credentials, outages and odd keys, against servers on loopback."""

import math
import os
import re
import threading
import time
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from pulmo_ray.base import buckets, storage
from pulmo_ray.base.errors import InputError, OutageError


@pytest.fixture(autouse=True)
def fresh_clients(monkeypatch):
    monkeypatch.setattr(buckets, "_hurried_until", 0.0)
    buckets._client.cache_clear()
    yield
    buckets._client.cache_clear()


class Listing(BaseHTTPRequestHandler):
    """Lists the server's one key, once it has let `stalls` requests go unanswered."""

    def do_GET(self):
        self.server.signatures.append(self.headers.get("Authorization", ""))
        if len(self.server.signatures) <= self.server.stalls:
            time.sleep(3)
            return
        entry = f"<Key>{self.server.key}</Key><Size>1</Size><LastModified>2020-01-01T00:00:00Z</LastModified>"
        body = f"<ListBucketResult><Contents>{entry}</Contents></ListBucketResult>".encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def mock(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Listing) as server:
        server.signatures, server.stalls, server.key = [], 0, "slides/a.svs"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        yield server
        server.shutdown()


@pytest.fixture
def profile(mock, monkeypatch, tmp_path):
    lines = ["[default]", "region = eu-west-1", f"endpoint_url = {os.environ['AWS_ENDPOINT_URL']}"]
    (tmp_path / "config").write_text("\n".join([*lines, "aws_access_key_id = mine", "aws_secret_access_key = secret"]))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "absent"))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL", "AWS_REGION"):
        monkeypatch.delenv(name)
    found = buckets.settings("s3", dict(os.environ))
    assert found["endpoint"].startswith("http://127.0.0.1:"), "nothing may be sent unless it stays on loopback"
    return found


def test_a_profile_gives_its_keys_and_endpoint_and_its_region_yields_to_the_variable(profile, mock, monkeypatch):
    storage.list_files("s3://lab/slides")
    monkeypatch.setenv("AWS_REGION", "ap-south-1")
    storage.list_files("s3://lab/slides")
    assert [re.search(r"=(\w+)/\d+/([\w-]+)/s3", text).groups() for text in mock.signatures] == [
        ("mine", "eu-west-1"),
        ("mine", "ap-south-1"),
    ]


def test_keys_are_asked_for_again_before_botocore_would_let_them_expire(profile):
    assert profile["credential_provider"]()["expires_at"] - datetime.now(UTC) < timedelta(minutes=15)


def test_a_sas_token_signs_requests():
    assert "skip_signature" not in buckets.settings("az", {"AZURE_STORAGE_SAS_TOKEN": "sv=1&sig=2"})


def test_a_stalled_request_is_tried_again(mock, monkeypatch):
    monkeypatch.setattr(buckets, "_STALL_S", 1)
    mock.stalls = 1
    assert [file.url for file in storage.list_files("s3://lab/slides")] == ["s3://lab/slides/a.svs"]
    assert len(mock.signatures) == 2


def test_a_key_with_two_slashes_is_named(mock):
    mock.key = "slides//a.svs"
    with pytest.raises(InputError, match=r"Rename that key.*slides//a\.svs"):
        storage.list_files("s3://lab/slides")


def test_a_short_outage_is_ridden_out_and_a_long_one_is_waited_for_once(bucket, server, monkeypatch):
    back = time.monotonic() + 6
    monkeypatch.setattr(server, "is_down", lambda: time.monotonic() < back)
    storage.write(f"{bucket}/a", b"kept")
    assert storage.read(f"{bucket}/a") == b"kept"

    back = math.inf
    monkeypatch.setattr(buckets, "_HURRIED_S", 0)
    with monkeypatch.context() as patch, pytest.raises(OutageError, match="storage failed"):
        patch.setattr(buckets, "RETRY_S", 0.5)
        buckets._client.cache_clear()
        storage.read(f"{bucket}/a")
    buckets._client.cache_clear()
    with pytest.raises(OutageError, match="does not answer"):
        storage.read(f"{bucket}/a")
