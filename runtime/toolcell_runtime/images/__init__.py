"""From a tool's folder to the image that it runs in and the code that is sent to it."""

from toolcell_runtime.images.accepted import pinned_name, source_of
from toolcell_runtime.images.config import ImagesConfig
from toolcell_runtime.images.programs import Program, build, resolve, watched_files
from toolcell_runtime.images.publisher import publish

__all__ = [
    "ImagesConfig",
    "Program",
    "build",
    "pinned_name",
    "publish",
    "resolve",
    "source_of",
    "watched_files",
]
