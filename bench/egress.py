"""What the broker costs, measured from inside a real sandbox: python -m bench.egress

The same client code runs in a sandbox and, with no broker, on the host. Added latency is the
difference of their medians. The upstream has a secret, so its responses are masked.
"""

import base64
import json
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.egress.servers import http_server, reply
from tests.harness import serving

MAX_ADDED_MS = 2
MIN_MIB_PER_SECOND = 50

CONFIG = """
[sandbox]
warm = 1

[secrets]
key = {{ env = "BENCH_KEY" }}

[upstreams.api]
url = "{api.url}"
headers = {{ Authorization = "Bearer {{key}}" }}

[grants.run_python]
hosts = ["{host.host}"]
upstreams = ["api"]
max_connections = 10000
max_traffic_mib = 10000
limits = {{ time_seconds = 200, cpu_seconds = 200 }}
"""

CLIENT = """
import contextlib, http.client, json, os, statistics, time

def measure(address, prefix="", tunnel=None):
    def connect():
        connection = http.client.HTTPConnection(address)
        if tunnel:
            connection.set_tunnel(tunnel)
        return contextlib.closing(connection)

    def get(connection, path, expected):
        start = time.perf_counter()
        connection.request("GET", prefix + path)
        response, size = connection.getresponse(), 0
        while data := response.read(1 << 20):
            size += len(data)
        assert (response.status, size) == (200, expected), (response.reason, size)
        return time.perf_counter() - start

    fresh = []
    for _ in range(REQUESTS):
        with connect() as connection:
            fresh.append(get(connection, "/small", 1024))
    with connect() as connection:
        kept = [get(connection, "/small", 1024) for _ in range(REQUESTS)]
        large = [get(connection, "/large", MIB << 20) for _ in range(3)]
    return {
        "kept_ms": statistics.median(kept) * 1000,
        "fresh_ms": statistics.median(fresh) * 1000,
        "mib_per_second": MIB / statistics.median(large),
    }
"""

IN_SANDBOX = """
from toolcell_tool import local_port, upstream_url
proxy = os.environ["http_proxy"].removeprefix("http://")
print(json.dumps({
    "proxy": measure(proxy, prefix=f"http://127.0.0.1:{PORT}"),
    "tunnel": measure(proxy, tunnel=f"127.0.0.1:{PORT}"),
    "port": measure(f"127.0.0.1:{local_port('127.0.0.1', PORT)}"),
    "upstream": measure(upstream_url("api").removeprefix("http://")),
}))
"""

ON_HOST = 'print(json.dumps(measure(f"127.0.0.1:{PORT}")))'


def measure(folder: Path, requests: int = 500, mib: int = 64) -> dict[str, dict[str, float]]:
    """For each route: the ms added on a kept connection and on a new one, and MiB a second."""
    text = base64.b64encode(os.urandom(mib * 768 * 1024))
    with http_server() as host, http_server() as api:
        host.routes = api.routes = {"/small": reply(text[:1024]), "/large": reply(text)}
        code = f"REQUESTS, MIB, PORT = {requests}, {mib}, {host.port}\n{CLIENT}"
        direct = json.loads(subprocess.check_output([sys.executable, "-c", code + ON_HOST]))
        config, env = CONFIG.format(host=host, api=api), {"BENCH_KEY": secrets.token_urlsafe(32)}
        with serving(folder, config, env) as runtime:
            call = runtime.client().call("run_python", {"code": code + IN_SANDBOX})
    if call.outcome != "OK":
        raise RuntimeError(f"{call.error}\n{call.stderr.decode()}")
    return {
        route: {
            "added_ms": round(figures["kept_ms"] - direct["kept_ms"], 3),
            "added_ms_new_connection": round(figures["fresh_ms"] - direct["fresh_ms"], 3),
            "mib_per_second": round(figures["mib_per_second"], 1),
        }
        for route, figures in json.loads(call.stdout).items()
    }


def meets_targets(routes: dict[str, dict[str, float]]) -> bool:
    return all(
        max(figures["added_ms"], figures["added_ms_new_connection"]) < MAX_ADDED_MS
        and figures["mib_per_second"] >= MIN_MIB_PER_SECOND
        for figures in routes.values()
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        routes = measure(Path(folder))
    print(json.dumps(routes, indent=2))
    sys.exit(0 if meets_targets(routes) else "The broker missed a target.")
