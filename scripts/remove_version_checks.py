"""Removes the import-time version checks from the generated stubs in the given folder.

protoc makes each stub refuse any protobuf or grpcio older than the generator, which would tie the
client to the newest of both. The code itself needs only the versions that client/pyproject.toml
names, and tests/client/test_distribution.py runs it on those.
"""

import re
import sys
from pathlib import Path

_CHECKS = re.compile(
    r"^from google\.protobuf import runtime_version .*\n"
    r"|^_runtime_version\.ValidateProtobufRuntimeVersion\(\n(?: .*\n)+\)\n"
    r"|^import warnings\n"
    r"|^GRPC_GENERATED_VERSION = (?s:.*?)^    \)\n",
    re.MULTILINE,
)

if __name__ == "__main__":
    for stub in Path(sys.argv[1]).glob("*_pb2*.py"):
        stub.write_text(_CHECKS.sub("", stub.read_text("utf-8")), "utf-8")
