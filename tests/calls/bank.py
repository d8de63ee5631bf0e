"""A refund tool that pays through a loopback bank, which counts the payments and can hold them."""

import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.calls.tools import write_tool

CONFIG = """
tool_folders = ["tools"]
sandbox.warm = 0
store.lease_seconds = 3
upstreams.bank = {{ url = "{url}", methods = ["POST"] }}

[grants.refund]
pin = false
upstreams = ["bank"]
limits.time_seconds = {seconds}

[[rules]]
name = "review"
tools = ["refund"]
when = "args.amount > 50"
effect = "require_approval"
"""
HANDLER = """
import urllib.request
urllib.request.urlopen(os.environ["TOOLCELL_UPSTREAM_BANK"], text.encode(), timeout=200)
return {"text": os.urandom(8).hex()}
"""


def write_refund(folder):
    write_tool(folder, "refund", HANDLER, fields="double amount = 2; int32 pin = 3;")


@contextmanager
def open_bank():
    """`paid` counts the payments by their text. One in `held` is not answered until released."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            text = self.rfile.read(int(self.headers["content-length"])).decode()
            with changed:
                bank.paid[text] += 1
                changed.wait_for(lambda: text not in held)
            self.send_response(204)
            self.end_headers()

        def log_message(self, *_):
            pass

    def release(*texts):
        with changed:
            held.difference_update(texts)
            changed.notify_all()

    held, changed = set(), threading.Condition()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as bank:
        bank.paid, bank.hold, bank.release = Counter(), held.add, release
        url = f"http://127.0.0.1:{bank.server_port}"
        bank.config = lambda seconds=200: CONFIG.format(url=url, seconds=seconds)
        bank.handle_error = lambda *_: None  # A cancelled call hangs up.
        threading.Thread(target=bank.serve_forever, args=(0.05,)).start()
        try:
            yield bank
        finally:
            release(*held)
            bank.shutdown()
