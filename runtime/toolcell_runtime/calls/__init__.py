"""The life of a call, from its request to its recorded outcome. pipeline.py is the way in."""

from toolcell_runtime.calls.pipeline import Pipeline

__all__ = ["Pipeline"]
