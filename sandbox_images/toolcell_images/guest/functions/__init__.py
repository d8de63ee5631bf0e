"""Runs and describes the functions that `toolcell add python` imports.

Unlike the rest of the guest, this needs pydantic, which the importer adds to the tool's image.
"""

from __future__ import annotations

import importlib
import sys
import typing
from types import ModuleType


def import_module(name: str) -> ModuleType:
    """Imports an author's module."""
    if sys.version_info < (3, 12):
        import typing_extensions

        # On older Pythons, pydantic accepts only the backported TypedDict.
        typing.TypedDict = typing_extensions.TypedDict
        typing.is_typeddict = typing_extensions.is_typeddict
    return importlib.import_module(name)
