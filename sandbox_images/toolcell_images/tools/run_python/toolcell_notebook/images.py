"""Saves figures and images in the work folder, whose files are returned to the caller."""

from __future__ import annotations

import itertools
import os
from typing import Any

_WORK = "/tmp/work"
# The methods by which an object offers itself to a notebook as a picture.
_FORMATS = {"_repr_png_": "png", "_repr_jpeg_": "jpg", "_repr_svg_": "svg"}


def save_picture(value: Any) -> str | None:
    """Returns the name of the new file, or None if the value is not a picture."""
    if hasattr(type(value), "savefig"):
        return save_figure(value)
    for method, extension in _FORMATS.items():
        if hasattr(type(value), method) and (data := getattr(value, method)()):
            data = data[0] if isinstance(data, tuple) else data  # The rest is metadata.
            name = _unused_name("image", extension)
            with open(f"{_WORK}/{name}", "xb") as file:
                file.write(data.encode() if isinstance(data, str) else data)
            return name
    return None


def save_figure(figure: Any) -> str:
    name = _unused_name("figure", "png")
    figure.savefig(f"{_WORK}/{name}", bbox_inches="tight")
    return name


def _unused_name(stem: str, extension: str) -> str:
    names = (f"{stem}_{number}.{extension}" for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(f"{_WORK}/{name}"))
