"""Converts JSON Schemas and loads the result, for tests."""

import json

from tests.contracts.authoring import write
from toolcell.v1.tool_pb2 import ToolOptions
from toolcell_runtime.contracts import load
from toolcell_runtime.contracts.importing import ImportedTool, to_proto

OPTIONS = ToolOptions(handler="handler:run")


def tool(arguments, name="it", result=None, description="Does it.", document=None):
    return ImportedTool(name, description, arguments, result, OPTIONS, document)


def contracts_of(tools, folder, cache, previous=None):
    conversion = to_proto("imported.test.v1", tools, previous)
    assert conversion.skipped == {}
    loaded = load([write(folder, conversion.text)], cache)
    assert loaded.problems == {}
    return {contract.name: contract for contract in loaded.contracts}


def compact(value):
    """As text, 1 differs from 1.0 and from true, and the order of keys counts."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def received(contract, arguments, dialect=0):
    """The JSON that the tool is given."""
    return compact(json.loads(contract.decode_arguments(json.dumps(arguments), dialect).json))
