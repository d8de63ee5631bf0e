"""A workspace enlarges its channel's pipes for a transfer, and gives the room back."""

import fcntl
import os

from toolcell_images.guest.workspace.pipes import Pipes


def test_a_pipe_is_large_until_it_can_shrink_without_losing_bytes():
    (reading, writing), pipes = os.pipe(), Pipes()
    with open(reading, "rb") as reader, open(writing, "wb", buffering=0) as writer:
        pipes.pause(writing)
        assert fcntl.fcntl(writing, fcntl.F_GETPIPE_SZ) == 2**20
        writer.write(bytes(200_000))
        pipes.shrink()
        assert reader.read(200_000) == bytes(200_000)
        pipes.shrink()
        assert fcntl.fcntl(writing, fcntl.F_GETPIPE_SZ) == 65536
