"""Which images a model is shown, and what it is told of the others."""

import base64
import json
import struct
import zlib

import pytest

from tests.orchestrator.scripted import Fail, call
from toolcell import Call
from toolcell.v1 import call_pb2
from toolcell_orchestrator import ModelError
from toolcell_orchestrator.images import MAX_IMAGE_BYTES, select_images


def png(width, height):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + zlib.crc32(kind + data).to_bytes(4)

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(bytes((width + 1) * height)))
    return b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b"")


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


def save(*contents):
    lines = (f"open('{n}.png', 'wb').write({data!r})" for n, data in enumerate(contents))
    return [call("run_python", code="\n".join(lines))]


def shows(request, data):
    return base64.b64encode(data).decode() in json.dumps(request.body)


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


@pytest.mark.parametrize("width", [9000, 3000], ids=["known limit", "lower limit"])
async def test_an_oversized_image_hides_no_other(width, api, agent, server):
    first, wide, beside, later = png(20, 10), png(width, 10), png(50, 10), png(100, 10)
    steps = iter([save(first), save(beside, wide), save(later), "Done."])
    server.play(
        lambda request: Fail(400, "image too large") if shows(request, wide) else next(steps)
    )
    assert (await agent(api).run("Go.")).completed
    last = server.requests[-1]
    assert [shows(last, data) for data in (first, wide, beside, later)] == [True, False, True, True]
    notes = [key for result in last.results for key in json.loads(result) if "images" in key]
    assert notes == ["images_not_shown" if width > 8000 else "images_refused"]


async def test_with_too_many_images_the_earlier_ones_give_way(agent, server):
    old, new = png(20, 10), png(30, 10)
    steps = iter([save(old), save(new), "Done."])

    def model(request):
        both = shows(request, old) and shows(request, new)
        return Fail(400, "At most 1 image may be provided") if both else next(steps)

    server.play(model)
    assert (await agent().run("Go.")).completed
    assert shows(server.requests[-1], new)
    assert "images_refused" in json.loads(server.requests[-1].results[0])


async def test_an_error_that_only_mentions_images_is_raised(agent, server):
    server.play(lambda r: Fail(400, "bad tool make_image") if r.results else save(png(1, 1)))
    with pytest.raises(ModelError, match="make_image"):
        await agent().run("Go.")
