"""Imports the pure modules of a built-in tool, which expect their own folder on the path."""

import importlib
import sys
from pathlib import Path
from unittest import mock

import toolcell_images

TOOLS = Path(toolcell_images.__file__).parent / "tools"


def tool_module(tool, name):
    with (
        mock.patch.object(sys, "path", [str(TOOLS / tool), *sys.path]),
        mock.patch.object(sys, "dont_write_bytecode", True),
    ):
        return importlib.import_module(name)
