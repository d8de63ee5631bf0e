"""The comments in the API's .proto files, which the generated stubs leave out."""

import subprocess
import sys
import tempfile
from collections import defaultdict
from functools import cache
from importlib import resources
from pathlib import Path

from google.protobuf.descriptor_pb2 import FileDescriptorSet

from toolcell_runtime.contracts.protos.symbols import index


@cache
def api_comments() -> dict[str, str]:
    """By the full name of each method, message and field. The first use runs protoc."""
    sources = resources.files("toolcell") / "proto"
    with tempfile.TemporaryDirectory(prefix="toolcell-protoc-") as folder:
        out = Path(folder, "out")
        flags = ["--include_source_info", "--include_imports", "-I.", f"-o{out}"]
        protoc = [sys.executable, "-P", "-m", "grpc_tools.protoc", *flags]
        command = [*protoc, "toolcell/v1/runtime.proto"]
        subprocess.run(command, cwd=str(sources), check=True, capture_output=True, timeout=60)
        files = FileDescriptorSet.FromString(out.read_bytes()).file
    ours = [file for file in files if file.package == "toolcell.v1"]
    return {name: symbol.comment for name, symbol in index(ours, defaultdict(Path)).items()}
