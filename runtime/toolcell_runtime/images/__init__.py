"""Builds the image that a tool runs in, and packs the code that is sent to its sandbox."""

from toolcell_runtime.images.accepted import pinned_name, source_of
from toolcell_runtime.images.config import ImagesConfig
from toolcell_runtime.images.programs import Program, build, resolve, stand_ins, watched_files
from toolcell_runtime.images.publisher import publish

__all__ = [
    "ImagesConfig",
    "Program",
    "build",
    "pinned_name",
    "publish",
    "resolve",
    "source_of",
    "stand_ins",
    "watched_files",
]
