"""Converts tools that are described in JSON Schema to a .proto file, for `toolcell add`.

`drafts` rewrites any draft as 2020-12, `messages` chooses the protobuf types, `numbering` keeps an
earlier import's field numbers, and `proto_text` writes the file.
"""

from toolcell_runtime.contracts.importing.conversion import Conversion, ImportedTool, to_proto

__all__ = ["Conversion", "ImportedTool", "to_proto"]
