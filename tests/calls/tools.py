"""Writes small tools for tests."""

from textwrap import dedent

_PROTO = """
syntax = "proto3";
package test.{name};
import "toolcell/v1/tool.proto";
import "buf/validate/validate.proto";

service Tool {{
  // A tool for tests.
  rpc Run(Request) returns (Reply) {{
    option (toolcell.v1.tool) = {{name: "{name}" handler: "handler:run" {options}}};
  }}
}}
message Request {{
  string text = 1 [(buf.validate.field).string.max_len = 100];
  {fields}
}}
message Reply {{
  string text = 1;
}}
"""


def write_tool(folder, name, body='return {"text": text}', options="", fields=""):
    """A tool in folder/tools/NAME whose handler has this body."""
    tool = folder / "tools" / name
    tool.mkdir(parents=True, exist_ok=True)
    lines = "".join(f"    {line}\n" for line in dedent(body).strip().splitlines())
    (tool / "handler.py").write_text(
        "import os, time\nfrom toolcell_tool import ToolError, current_call\n\n"
        f"def run(text, **others):\n{lines}"
    )
    (tool / f"{name}.proto").write_text(_PROTO.format(name=name, options=options, fields=fields))
    return tool
