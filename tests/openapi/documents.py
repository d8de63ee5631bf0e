"""Small documents for the tests, and the handler's modules outside a sandbox."""

import importlib
import sys
from pathlib import Path
from unittest import mock

import toolcell_images
from toolcell_cli.openapi.document import Document
from toolcell_cli.openapi.operations import read_api

IMAGES = Path(toolcell_images.__file__).parent
STRING = {"type": "string"}
BINARY = {"type": "string", "format": "binary"}
PROGRESS = "Reading the document\nWriting the contracts\n"


def handler_module(name):
    folders = [str(IMAGES / "openapi"), str(IMAGES / "tools" / "call_api")]
    with (
        mock.patch.object(sys, "path", folders + sys.path),
        mock.patch.object(sys, "dont_write_bytecode", True),
    ):
        return importlib.import_module(name)


def api_of(paths, only=(), supplied=(), **top):
    version = {} if "swagger" in top else {"openapi": "3.1.0"}
    return read_api(Document(version | {"paths": paths} | top, "test"), "t", only, supplied)


def only_operation(paths, **top):
    api = api_of(paths, **top)
    assert not api.skipped
    [operation] = api.operations
    return operation


def parameter(name, place, schema=STRING, **more):
    return {"name": name, "in": place, "schema": schema} | more


def record(**properties):
    return {"type": "object", "properties": properties}


def content(media_type, schema, **more):
    return {"content": {media_type: {"schema": schema} | more}}
