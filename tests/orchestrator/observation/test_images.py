"""Which images a model is shown, and what it is told of the others."""

import base64
import struct

import pytest

from tests.orchestrator.steps import png
from toolcell import Call
from toolcell.v1 import call_pb2
from toolcell_orchestrator.observation.images import MAX_IMAGE_BYTES, select_images


def gif(width, height):
    return b"GIF89a" + struct.pack("<HH", width, height) + bytes(30)


def jpeg(width, height):
    return b"\xff\xd8\xff\xc0\x00\x0b\x08" + struct.pack(">HH", height, width) + bytes(30)


def webp(width, height):
    size = (width - 1).to_bytes(3, "little") + (height - 1).to_bytes(3, "little")
    return b"RIFF\x16\0\0\0WEBPVP8X\x0a\0\0\0" + bytes(4) + size + bytes(8)


def made(*contents):
    files = [call_pb2.File(path=f"f{n}", content=data) for n, data in enumerate(contents)]
    return Call.from_proto(call_pb2.Call(outcome=call_pb2.OUTCOME_OK, files=files))


@pytest.mark.parametrize("image", [png, gif, jpeg, webp])
def test_an_image_with_too_long_a_side_is_left_out_with_a_note(image):
    [shown], notes = select_images(made(image(8001, 1), image(1, 8001), image(8000, 1)))
    assert base64.b64decode(shown.base64) == image(8000, 1)
    assert [note.split(" pixels")[0] for note in notes] == [
        "f0 has a side over 8000",
        "f1 has a side over 8000",
    ]


def test_a_heavy_image_and_a_fifth_are_left_out_with_a_note():
    small = png(1, 1)
    shown, notes = select_images(made(small + bytes(MAX_IMAGE_BYTES), b"text", *[small] * 5))
    assert (len(shown), [note.split()[0] for note in notes]) == (4, ["f0", "f6"])
