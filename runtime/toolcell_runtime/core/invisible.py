"""Finds the characters that a person who reviews a text would not see."""

import re

# Python counts these as printable, and terminals draw nothing for them.
BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0"
    "\U000e0100-\U000e01ef]"
)


def is_visible(text: str) -> bool:
    return text.isprintable() and not BLANK.search(text)
