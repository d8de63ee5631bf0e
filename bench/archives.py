"""Measures what a call costs in the store and in an archive, and what archiving costs a runtime.

    python -m bench.archives [--calls 300] [--home FOLDER [--before TIME]]

Without --home it makes real calls of `print(1)`, each with a request id, and weighs the store
before and after archiving them. With --home it archives that state folder's store, such as the one
that `python -m bench.ledger --home FOLDER` builds, while it makes calls.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from tests.harness import TOOLCELL, Site, serving

CONFIG = "[sandbox]\nwarm = 2\n"


def _stored_bytes(site: Site) -> dict[str, int]:
    """The pages in use by each table, with its indexes."""
    sql = "SELECT tbl_name, sum(pgsize) FROM dbstat JOIN sqlite_master USING (name) GROUP BY 1"
    with site.store() as db:
        return dict(db.execute(sql))


def _archive(site: Site, file: Path) -> int:
    done = site.cli("audit", "archive", "--before", "0s", "-o", file, "--yes")
    assert done.returncode == 0, done.stderr
    return file.stat().st_size


def bytes_per_call(folder: Path, calls: int) -> dict[str, Any]:
    def make_calls(numbers: range) -> None:
        with serving(folder, CONFIG) as site:
            client = site.client(end_user="maria")
            for number in numbers:
                assert (
                    client.call("run_python", {"code": "print(1)"}, request_id=f"r{number}").outcome
                    == "OK"
                )

    def growth(earlier: dict[str, int]) -> dict[str, int]:
        sizes = {name: size - earlier[name] for name, size in _stored_bytes(site).items()}
        return {name: round(size / calls) for name, size in sizes.items() if size}

    site = Site(folder, CONFIG)
    make_calls(range(1))
    fixed, empty = _archive(site, folder / "1.jsonl"), _stored_bytes(site)
    make_calls(range(1, calls + 1))
    stored = growth(empty)
    in_file = round((_archive(site, folder / "2.jsonl") - fixed) / calls)
    return {"in_store": stored, "in_archive": in_file, "in_store_once_archived": growth(empty)}


def while_serving(folder: Path, home: Path, before: str) -> dict[str, Any]:
    with serving(folder, CONFIG, home=home) as site:
        client, runtime = site.client(), psutil.Process(site.process.pid)

        def call_ms() -> float:
            time.sleep(0.25)  # So that each call finds a warm sandbox.
            start = time.perf_counter()
            assert client.call("calculate", {"expression": "1+1"}).outcome == "OK"
            return (time.perf_counter() - start) * 1000

        idle = [call_ms() for _ in range(41)][1:]
        file, start, cpu = (
            folder / "archive.jsonl",
            time.perf_counter(),
            sum(runtime.cpu_times()[:2]),
        )
        command = [TOOLCELL, "audit", "archive", "--before", before, "-o", str(file), "--yes"]
        busy, memory = [], [runtime.memory_info().rss]
        with subprocess.Popen(command, env=site.env, cwd=folder, stdout=subprocess.PIPE) as process:
            while process.poll() is None:
                busy.append(call_ms())
                memory.append(runtime.memory_info().rss)
            said = process.communicate()[0].decode()
        assert process.returncode == 0
        return {
            "said": said,
            "seconds": round(time.perf_counter() - start),
            "cpu_seconds": round(sum(runtime.cpu_times()[:2]) - cpu),
            "file_mib": round(file.stat().st_size / 2**20),
            "runtime_mib": {"before": memory[0] // 2**20, "peak": max(memory) // 2**20},
            "call_ms": {
                name: {"p50": round(statistics.median(each), 1), "max": round(max(each))}
                for name, each in (("before", idle), ("while archiving", busy))
            },
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--calls", type=int, default=300)
    parser.add_argument("--home", type=Path, help="its old entries are deleted")
    parser.add_argument("--before", default="0s")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="toolcell-archives-") as folder:
        if options.home:
            result = while_serving(Path(folder), options.home.absolute(), options.before)
        else:
            result = bytes_per_call(Path(folder), options.calls)
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
