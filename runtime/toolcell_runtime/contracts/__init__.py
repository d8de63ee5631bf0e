"""Loads tools' contracts from .proto files, describes them to models and validates JSON.

Each part imports only later ones: lint, importing, loading, contract, shape_builder,
json_schema, validation, shapes, protos.
"""

from toolcell_runtime.contracts.contract import Contract
from toolcell_runtime.contracts.loading import Loaded, load
from toolcell_runtime.contracts.names import nearest
from toolcell_runtime.contracts.validation.redaction import redact
from toolcell_runtime.contracts.validation.values import Values
from toolcell_runtime.contracts.validation.violations import Invalid

__all__ = ["Contract", "Invalid", "Loaded", "Values", "load", "nearest", "redact"]
