"""Writes small contracts for tests."""

HEAD = """\
syntax = "proto3";
package {package};
import "buf/validate/validate.proto";
import "toolcell/v1/tool.proto";
"""
RPC = """\
  // {comment}
  rpc {rpc}({rpc}Request) returns ({rpc}Response) {{
    option (toolcell.v1.tool) = {{{options}}};
  }}
"""
FIELDS = "// The city to look up.\n  string city = 1;"
FIELD_LINE = 13


def proto(
    rpc="Forecast",
    fields=FIELDS,
    *,
    package=None,
    options='handler: "handler:run"',
    comment="Predicts tomorrow's weather in a city.",
    more="",
):
    return (
        HEAD.format(package=package or f"{rpc.lower()}.v1")
        + f"service {rpc}Service {{\n{RPC.format(rpc=rpc, options=options, comment=comment)}}}\n"
        + f"message {rpc}Request {{\n  {fields}\n}}\nmessage {rpc}Response {{}}\n{more}\n"
    )


def write(folder, text, name="tool.proto"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder
