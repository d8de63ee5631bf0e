"""Binds each tool's contract, program and grant into the version that is served."""

from toolcell_runtime.catalog.tools import Catalog, Tool

__all__ = ["Catalog", "Tool"]
