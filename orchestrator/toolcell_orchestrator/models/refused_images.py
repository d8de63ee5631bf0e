"""Finds which images to withhold when a provider refuses a request because of them."""

import base64
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from toolcell_orchestrator.core.messages import ImageId, Message, Results, ToolResult, to_json
from toolcell_orchestrator.observation.images import longest_side

_MAX_SINGLE_TRIES = 3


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
    sides = {key: longest_side(base64.b64decode(image.base64)) for key, image in latest.items()}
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
