"""Exponential backoff, for everything in Toolcell that retries or polls."""

import random


def backoff_seconds(retries: int, first: float, longest: float, jitter: float = 0) -> float:
    """How long to wait after `retries` earlier waits: `first`, doubled each time up to `longest`.

    `jitter` is the largest fraction taken off at random, so that clients do not retry together.
    """
    return min(first * 2.0 ** min(retries, 64), longest) * random.uniform(1 - jitter, 1)
