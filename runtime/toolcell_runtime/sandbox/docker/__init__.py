"""The Docker engine. Docker's types stay inside this package."""

from toolcell_runtime.sandbox.docker.endpoint import connect

__all__ = ["connect"]
