"""Toolcell's own .proto files."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent


def test_the_api_passes_buf_lint():
    lint = subprocess.run([BIN / "buf", "lint", ROOT / "proto"], capture_output=True, text=True)
    assert (lint.returncode, lint.stdout) == (0, "")


def test_the_committed_stubs_are_fresh(tmp_path):
    rules = "runtime/toolcell_runtime/policy/rules"
    for folder in ("client", rules):
        (tmp_path / folder).mkdir(parents=True)
    for source in ("proto", "scripts", f"{rules}/syntax_tree.proto"):
        (tmp_path / source).symlink_to(ROOT / source)
    make = ["make", "-f", ROOT / "Makefile", "stubs", f"BIN={BIN}"]
    subprocess.run(make, cwd=tmp_path, check=True)

    def stubs(root):
        patterns = ["client/toolcell/v1/*_pb2*", "runtime/**/generated/*", f"{rules}/*.binpb"]
        return {path.name: path.read_bytes() for each in patterns for path in root.glob(each)}

    fresh, committed = stubs(tmp_path), stubs(ROOT)
    stale = [name for name in fresh | committed if fresh.get(name) != committed.get(name)]
    assert fresh and not stale, "Run `make stubs`."
