"""Chooses which of a tool's files a model is shown as images, and says why the others are not."""

import base64
import io
from collections.abc import Iterator, Sequence

import imagesize
from msgspec.structs import replace

from toolcell import Call, Outcome
from toolcell_orchestrator.messages import Image, Message, Results, ToolResult, to_json

MAX_IMAGES = 4
# Anthropic's limits, which are the lowest: five million characters of base64, and 8,000 pixels.
MAX_IMAGE_BYTES = 3_750_000
MAX_IMAGE_SIDE = 8000
_MAX_NOTES = 8
_MAX_SINGLE_TRIES = 3
_SIGNATURES = {
    b"\x89PNG\r\n\x1a\n": "image/png",
    b"\xff\xd8\xff": "image/jpeg",
    b"GIF87a": "image/gif",
    b"GIF89a": "image/gif",
}

ImageId = tuple[str, int]
"""The id of a tool result, and the position of an image in it."""


def select_images(call: Call) -> tuple[list[Image], list[str]]:
    """The images to show from a successful call, and a sentence on each that is left out."""
    shown: list[Image] = []
    notes: list[str] = []
    for path, data in call.files.items() if call.outcome is Outcome.OK else ():
        if not (media_type := _media_type(data)):
            continue
        if len(data) > MAX_IMAGE_BYTES:
            notes.append(f"{path} is over {MAX_IMAGE_BYTES} bytes. Save a smaller copy.")
        elif len(shown) == MAX_IMAGES:
            notes.append(f"{path} is left out, as one call shows at most {MAX_IMAGES} images.")
        elif _longest_side(data) > MAX_IMAGE_SIDE:
            notes.append(f"{path} has a side over {MAX_IMAGE_SIDE} pixels. Save a smaller copy.")
        else:
            shown.append(Image(media_type, base64.b64encode(data).decode()))
    if len(notes) > _MAX_NOTES:
        notes[_MAX_NOTES:] = [f"{len(notes) - _MAX_NOTES} more images are left out."]
    return shown, notes


def _media_type(data: bytes) -> str | None:
    """Goes by the content, whatever the file is named."""
    if data[:4] == b"RIFF" and data[8:12] == b"WEBP":
        return "image/webp"
    return next((kind for start, kind in _SIGNATURES.items() if data.startswith(start)), None)


def _longest_side(data: bytes) -> int:
    """Reads only the header. Negative if that is damaged."""
    return int(max(imagesize.get(io.BytesIO(data), exif_rotation=False)))


def images_to_withhold(
    messages: Sequence[Message], withheld: frozenset[ImageId]
) -> Iterator[frozenset[ImageId]]:
    """Sets of images to try leaving out of a request that the provider refused for its images.

    A provider does not say which image is at fault. The earlier ones go first, in case there are
    too many in all. Then the latest turn's go, damaged and large ones first. The last set is all.
    """
    turns = [
        {
            (result.id, position): image
            for result in message.results
            for position, image in enumerate(result.images)
            if (result.id, position) not in withheld
        }
        for message in messages
        if isinstance(message, Results)
    ]
    if not any(turns):
        return
    *earlier, latest = filter(None, turns)
    if earlier:
        yield withheld.union(*earlier)
    sides = {key: _longest_side(base64.b64decode(image.base64)) for key, image in latest.items()}
    suspects = sorted(latest, key=lambda key: (sides[key] > 0, -sides[key]))
    for count in range(1, min(len(suspects), _MAX_SINGLE_TRIES + 1)):
        yield withheld.union(suspects[:count])
    yield withheld.union(latest)
    if earlier:
        yield withheld.union(latest, *earlier)


def without_images(result: ToolResult, withheld: frozenset[ImageId]) -> ToolResult:
    """The result without those images, and with a note that tells the model so."""
    kept = [image for at, image in enumerate(result.images) if (result.id, at) not in withheld]
    if len(kept) == len(result.images):
        return result
    numbers = [str(at + 1) for at in range(len(result.images)) if (result.id, at) in withheld]
    note = to_json(
        f"The model's provider refused the request, so of this call's {len(result.images)} "
        f"images you are not shown number {', '.join(numbers)}."
    )
    # A result with images lists its files, so its text is a JSON object that has members.
    text = f'{result.text.removesuffix("}")},"images_refused":{note}}}'
    return replace(result, text=text, images=kept)
