"""A .proto is a tool: loading it, describing it to models, and holding JSON to it."""

from toolcell_runtime.contracts.contract import Contract
from toolcell_runtime.contracts.loading import Loaded, load
from toolcell_runtime.contracts.redaction import redact, scrub
from toolcell_runtime.contracts.values import Values
from toolcell_runtime.contracts.violations import Invalid, nearest

__all__ = ["Contract", "Invalid", "Loaded", "Values", "load", "nearest", "redact", "scrub"]
