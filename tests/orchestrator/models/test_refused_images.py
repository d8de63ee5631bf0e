"""What an agent does when a provider refuses a request for its images."""

import base64
import json

import pytest

from tests.orchestrator.scripted import Fail, call
from tests.orchestrator.steps import png
from toolcell_orchestrator import ModelError


def save(*contents):
    lines = (f"open('{n}.png', 'wb').write({data!r})" for n, data in enumerate(contents))
    return [call("run_python", code="\n".join(lines))]


def shows(request, data):
    return base64.b64encode(data).decode() in json.dumps(request.body)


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
