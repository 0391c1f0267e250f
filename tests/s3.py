"""A SeaweedFS server on loopback, behind a proxy that counts the bytes read and can be made to fail."""

import http.client
import json
import os
import socket
import subprocess
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

BUCKET, KEY, SECRET = "lab", "test", "testsecret"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def client_environment(port):
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


class Forward(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, headers, data = 503, [("Content-Length", "0")], b""
        if not self.server.is_down():
            upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
            upstream.request(self.command, self.path, body, dict(self.headers))
            reply = upstream.getresponse()
            status, data = reply.status, reply.read()
            headers = [
                (k, v) for k, v in reply.getheaders() if k.lower() not in ("transfer-encoding", "content-length")
            ]
            headers.append(("Content-Length", reply.getheader("Content-Length", str(len(data)))))
            upstream.close()
            if self.command == "GET":
                self.server.gets[self.path] += len(data)
        with suppress(ConnectionError):
            self.send_response_only(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(data)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = forward

    def log_message(self, *_):
        pass


@contextmanager
def running(folder):
    import boto3
    from botocore.config import Config

    identity = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    flags = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-master.volumeSizeLimitMB=256"]
    flags += ["-volume.max=0", "-s3", "-s3.port.iceberg=0", "-s3.config=s3.json", "-dir=."]
    flags += [f"-{name}={port}" for name, port in ports.items()]
    proxy = ThreadingHTTPServer(("127.0.0.1", int(os.environ["AWS_ENDPOINT_URL"].rpartition(":")[2])), Forward)
    proxy.upstream, proxy.gets, proxy.is_down = ports["s3.port"], Counter(), lambda: False
    with open(folder / "log", "wb") as log:
        weed = subprocess.Popen(["weed", "server", *flags], cwd=folder, stdout=log, stderr=log)
    threading.Thread(target=proxy.serve_forever, daemon=True).start()
    try:
        client = boto3.client(
            "s3", endpoint_url=f"http://127.0.0.1:{proxy.upstream}", config=Config(retries={"max_attempts": 0})
        )
        deadline = time.monotonic() + 90
        while True:
            try:
                with suppress(client.exceptions.BucketAlreadyOwnedByYou, client.exceptions.BucketAlreadyExists):
                    client.create_bucket(Bucket=BUCKET)
                client.put_object(Bucket=BUCKET, Key="ready", Body=bytes(2**20))
                break
            except Exception:
                if weed.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError((folder / "log").read_text()[-2000:]) from None
                time.sleep(0.5)
        yield proxy
    finally:
        proxy.shutdown()
        proxy.server_close()
        weed.kill()
        weed.wait()
