"""Start server.py first."""

from urllib.request import urlopen

import pytest


@pytest.mark.parametrize(("count", "words"), [(0, "0 boxes"), (1, "1 box"), (3, "3 boxes")])
def test_the_noun_agrees_with_the_count(count, words):
    with urlopen(f"http://localhost:8000/{count}/box") as answer:
        assert answer.read().decode() == words
