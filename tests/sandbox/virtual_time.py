"""Runs an async test on a clock that jumps to the next timer whenever nothing else can run.

`await asyncio.sleep(60)` then moves the clock by a minute and returns at once. It suits code
that waits only on timers and futures: the clock does not wait for threads or sockets.
"""

import asyncio
import functools
import selectors
import time
from unittest import mock


class _JumpingSelector(selectors.DefaultSelector):
    def __init__(self):
        super().__init__()
        self.now = 1000.0

    def select(self, timeout=None):
        assert timeout is not None, "the test waits for something that no timer will bring"
        self.now += timeout
        return super().select(0)


def in_virtual_time(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        selector = _JumpingSelector()
        with (
            mock.patch.object(time, "monotonic", lambda: selector.now),
            asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(selector)) as runner,
        ):
            runner.run(test(*args, **kwargs))

    return run
