"""Loads PostgreSQL's values so that none is refused or changed by a Python type's limits."""

from typing import Any

import psycopg
from psycopg.abc import AdaptContext, Buffer
from psycopg.adapt import AdaptersMap, Loader
from psycopg.pq import Format
from psycopg.types.string import TextLoader

_EXACT_IN_PYTHON = {"bool", "bytea", "float4", "float8", "int2", "int4", "int8", "oid", "record"}
_TEMPORAL = {"date", "time", "timetz", "timestamp", "timestamptz"}


class _TemporalLoader(Loader):
    """Gives the server's text for what Python cannot hold, such as infinity, 24:00 or 44 BC."""

    def __init__(self, oid: int, context: AdaptContext | None = None) -> None:
        super().__init__(oid, context)
        standard = psycopg.adapters.get_loader(oid, Format.TEXT)
        assert standard is not None
        self._standard = standard(oid, context)

    def load(self, data: Buffer) -> Any:
        try:
            return self._standard.load(data)
        except (psycopg.DataError, OverflowError, ValueError):
            return bytes(data).decode()


def register_loaders(adapters: AdaptersMap) -> None:
    """Any other type comes as the server prints it. Arrays follow their elements' type."""
    for info in adapters.types:
        if info.name not in _EXACT_IN_PYTHON:
            loader = _TemporalLoader if info.name in _TEMPORAL else TextLoader
            adapters.register_loader(info.oid, loader)
