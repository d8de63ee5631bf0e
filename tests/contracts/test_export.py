import subprocess
import sys

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from tests.contracts.authoring import proto, write
from tests.harness import Site
from toolcell.v1.runtime_pb2 import ExportContractResponse
from toolcell_runtime.contracts.protos.export import gather
from toolcell_runtime.contracts.protos.options import parse_options
from toolcell_runtime.contracts.protos.standard import VALIDATE, standard_file
from toolcell_runtime.core.errors import SetupError


def meaning(message):
    """Without what protoc derives, and with options compared as values and not as bytes."""
    return {
        field.name: (
            parse_options(value)
            if field.name == "options"
            else [meaning(each) for each in value]
            if field.message_type
            else value
        )
        for field, value in message.ListFields()
        if field.name not in ("json_name", "syntax")
    }


def test_the_exported_text_compiles_alone_to_the_same_validate_proto(tmp_path, tools):
    contract = tools["types"]
    files = gather(
        [ExportContractResponse(descriptor_set=contract.descriptor_set, sources=contract.sources)]
    )
    for name, data in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(data)
    protos = [name for name in files if name.endswith(".proto")]
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", "-oout", *protos]
    subprocess.run(protoc, cwd=tmp_path, check=True)
    compiled = FileDescriptorSet.FromString((tmp_path / "out").read_bytes())
    by_name = {file.name: file for file in compiled.file}
    assert {"everything/v1/everything.proto", "toolcell/v1/runtime.proto"} <= by_name.keys()
    assert meaning(by_name[VALIDATE]) == meaning(standard_file(VALIDATE))


@pytest.mark.parametrize("name", ["../x.proto", "/x.proto", "a/../../x.proto", "conftest.py"])
def test_a_file_name_that_could_do_harm_is_not_exported(name):
    assert "a/x.proto" in gather([ExportContractResponse(sources={"a/x.proto": ""})])
    with pytest.raises(SetupError, match="not safe"):
        gather([ExportContractResponse(sources={name: ""})])


def test_an_export_needs_no_serving_runtime_and_is_a_baseline_for_check(tmp_path):
    site = Site(tmp_path, 'tool_folders = ["tool"]\n[sandbox]\nwarm = 2')
    folder = write(tmp_path / "tool", proto())
    write(folder, "def run(city): pass", "handler.py")
    assert "tool/api/forecast/v1/tool.proto" in site.cli("export", "--out", "tool/api").stdout
    assert site.cli("check", "--against", "tool/api").returncode == 0
    write(folder, proto(fields=""))
    assert "was deleted" in site.cli("check", "--against", "tool/api").stdout
