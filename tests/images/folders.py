"""Writes tool folders, as an author would."""

import subprocess
import tempfile
from pathlib import Path

CONTRACT = """
syntax = "proto3";
package {name}.v1;
import "toolcell/v1/tool.proto";
service Tools {{
  // Answers with some text.
  rpc Run(Text) returns (Text) {{ option (toolcell.v1.tool) = {{ name: "{name}" {options} }}; }}
}}
message Text {{
  // Any text.
  string text = 1;
}}
"""

# Shouts the text that it is given.
SHOUT = r"""
#include <ctype.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

int main(void) {
    char input[256] = "", text[200] = "";
    fread(input, 1, sizeof input - 1, stdin);
    sscanf(input, "{ \"text\" : \"%199[^\"]", text);
    if (!strcmp(text, "hang")) pause();
    if (!strcmp(text, "fail")) return fputs("no good", stderr), 3;
    for (char *c = text; *c; c++) *c = toupper(*c);
    FILE *copy = fopen("copy.txt", "w");
    fputs(text, copy);
    fclose(copy);
    printf("{\"text\": \"%s\"}", text);
}
"""


def write_tool(parent, name, files, options='handler: "tool:run"'):
    folder = parent / name
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.proto").write_text(CONTRACT.format(name=name, options=options))
    for file, text in files.items():
        (folder / file).write_text(text)
    return folder


def write_compiled_tool(parent):
    """`shout`: a static program, alone in its image."""
    dockerfile = "FROM scratch\nCOPY shout /shout\n"
    folder = write_tool(parent, "shout", {"Dockerfile": dockerfile}, 'command: "/shout"')
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "shout.c").write_text(SHOUT)
        compiler = ["gcc", "-static", "-s", "-w", "-o", folder / "shout", "shout.c"]
        subprocess.run(compiler, cwd=scratch, check=True)
