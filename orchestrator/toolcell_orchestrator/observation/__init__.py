"""What a model is told about a finished call. `report` is public: see docs/guides/own-loop.md."""

from toolcell import report

__all__ = ["report"]
