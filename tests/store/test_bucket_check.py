"""Wrong settings for a bucket show before any call needs it.

A loopback server plays S3. Like some real ones, it has no DeleteObjects.
"""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.harness import Site, eventually
from toolcell_runtime.app.store_checks import StoreChecks
from toolcell_runtime.store.config import BucketConfig

CREDENTIALS = {"AWS_ACCESS_KEY_ID": "key", "AWS_SECRET_ACCESS_KEY": "a-secret"}


class _S3(BaseHTTPRequestHandler):
    def answer(self):
        objects, body = self.server.objects, b""
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.command == self.server.forbidden:
            status = 403
        elif not self.path.startswith("/files/"):
            status = 404
        elif self.command == "PUT":
            status, objects[self.path] = 200, sent
        elif self.command == "DELETE":
            status = 204
            del objects[self.path]
        else:
            status, body = (200, objects[self.path]) if self.path in objects else (404, b"")
        self.send_response(status)
        self.send_header("ETag", '"1"')
        self.send_header("Last-Modified", self.date_time_string())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_HEAD = do_GET = do_PUT = do_DELETE = answer

    def log_message(self, *_):
        pass


@contextmanager
def s3(forbidden=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), _S3) as server:
        server.objects, server.forbidden = {}, forbidden
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("name", "forbidden", "cause"),
    [
        ("files", None, ""),
        ("misspelt", None, "404"),
        *(("files", method, "403") for method in ("HEAD", "PUT", "GET", "DELETE")),
    ],
)
async def test_each_missing_right_is_found(sqlite_site, monkeypatch, name, forbidden, cause):
    for variable, value in CREDENTIALS.items():
        monkeypatch.setenv(variable, value)
    with s3(forbidden) as server:
        bucket = BucketConfig(bucket=name, endpoint=server.url)
        async with sqlite_site.open(s3=bucket) as store:
            checks = StoreChecks(store, bucket)
            await checks.refresh()
    assert bool(checks.bucket_problem) == bool(cause) and cause in checks.bucket_problem
    assert "a-secret" not in checks.bucket_problem
    assert bool(server.objects) == (forbidden == "DELETE")


def test_a_runtime_logs_it_at_start_and_status_fails_while_other_calls_work(tmp_path):
    with s3(forbidden="PUT") as server:
        config = f'[sandbox]\nwarm = 0\n[store.s3]\nbucket = "files"\nendpoint = "{server.url}"\n'
        site = Site(tmp_path, config, CREDENTIALS)
        site.start()
        try:
            eventually(lambda: "The bucket files cannot be used" in site.log())
            status = site.cli("status")
            assert status.returncode == 1 and "Files: The bucket files" in status.stdout
            assert site.client().call("calculate", {"expression": "6*7"}).outcome == "OK"
        finally:
            site.stop()
