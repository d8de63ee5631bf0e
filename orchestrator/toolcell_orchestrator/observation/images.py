"""Chooses which of a tool's files a model is shown as images, and says why the others are not."""

import base64
import io

import imagesize

from toolcell import Call, Outcome, Tool
from toolcell.mcp_results import attachments
from toolcell_orchestrator.core.messages import Image

MAX_IMAGES = 4
# Anthropic's limits, which are the lowest: five million characters of base64, and 8,000 pixels.
MAX_IMAGE_BYTES = 3_750_000
MAX_IMAGE_SIDE = 8000
_MAX_NOTES = 8
_SIGNATURES = {
    b"\x89PNG\r\n\x1a\n": "image/png",
    b"\xff\xd8\xff": "image/jpeg",
    b"GIF87a": "image/gif",
    b"GIF89a": "image/gif",
}


def select_images(call: Call, tool: Tool | None = None) -> tuple[list[Image], list[str]]:
    """The images to show from a successful call, and a sentence on each that is left out."""
    shown: list[Image] = []
    notes: list[str] = []
    files = call.files if call.outcome is Outcome.OK else {}
    if tool and tool.server and call.result:
        files = attachments(call.result) | files
    for path, data in files.items():
        if not (media_type := _media_type(data)):
            continue
        if len(data) > MAX_IMAGE_BYTES:
            notes.append(f"{path} is over {MAX_IMAGE_BYTES} bytes. Save a smaller copy.")
        elif len(shown) == MAX_IMAGES:
            notes.append(f"{path} is left out, as one call shows at most {MAX_IMAGES} images.")
        elif longest_side(data) > MAX_IMAGE_SIDE:
            notes.append(f"{path} has a side over {MAX_IMAGE_SIDE} pixels. Save a smaller copy.")
        else:
            shown.append(Image(media_type, base64.b64encode(data).decode()))
    if len(notes) > _MAX_NOTES:
        notes[_MAX_NOTES:] = [f"{len(notes) - _MAX_NOTES} more images are left out."]
    return shown, notes


def _media_type(data: bytes) -> str | None:
    """The image's type from its first bytes, whatever the file is named. None for other files."""
    if data[:4] == b"RIFF" and data[8:12] == b"WEBP":
        return "image/webp"
    return next((kind for start, kind in _SIGNATURES.items() if data.startswith(start)), None)


def longest_side(data: bytes) -> int:
    """In pixels, from the image's header. Negative if the header is damaged."""
    return int(max(imagesize.get(io.BytesIO(data), exif_rotation=False)))
