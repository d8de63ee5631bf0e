"""What the runtime, the carrier and the templates say to each other. No I/O.

A message is a frame (frames.py) whose payload starts with the number of a sandbox or a template.
The runtime chooses the numbers, and never uses one twice.
"""

from __future__ import annotations

from _struct import Struct

from .. import frames

# From the runtime.
CONFIGURE = 1  # The marshalled system calls to deny, and a jail to try. Once, first.
ADD_TEMPLATE = 2  # What the new template is to preload, marshalled.
DROP_TEMPLATE = 3  # It has no sandboxes left.
START = 4  # The template's number, then the marshalled jail.
KILL = 5
PING = 6
# Both ways.
DATA = 16  # Bytes of the sandbox's channel.
# To the runtime.
PONG = 32  # Answers CONFIGURE and PING.
CREDIT = 33  # A count of DATA bytes that the sandbox has taken.
ENDED = 34  # EXIT, then the end of the supervisor's stderr. Its processes and cgroups are gone.

FIRST_TEMPLATE = 0
"""The helper's PID 1. It preloads only the guest, and forks the other templates."""
NUMBER = Struct("!Q")
EXIT = Struct("!h?")  # The exit code, and whether the kernel killed a process for memory.
JAIL_FAILED = -1
"""The exit code of a sandbox that could not be made. Nothing ran in it."""


def encode(kind: int, number: int = 0, body: bytes = b"") -> bytes:
    return frames.HEADER.pack(kind, NUMBER.size + len(body)) + NUMBER.pack(number) + body


def split(payload: bytes) -> tuple[int, bytes]:
    """The number that a payload starts with, and the rest of it."""
    return NUMBER.unpack_from(payload)[0], payload[NUMBER.size :]
