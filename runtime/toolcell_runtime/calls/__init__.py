"""The life of a call, from its request to its recorded outcome. Start reading at runner.py."""

from toolcell_runtime.calls.runner import CallRunner

__all__ = ["CallRunner"]
