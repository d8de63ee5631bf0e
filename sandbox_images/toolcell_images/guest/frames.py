"""The channel's wire format, shared by the runtime and the supervisor. No I/O.

A frame is a kind (1 byte), a length (4 bytes, big-endian) and that many bytes. The runtime sends
first. What it sends may be marshalled, since the sandbox trusts it; what it receives never is.
"""

from __future__ import annotations

from _struct import Struct

# To the sandbox.
SETUP = 1  # Marshalled settings. Once, first.
CALL = 2  # A seal, then a marshalled request. Answered by one END.
STOP = 3  # Kill every process now.
PING = 4
CLOSE = 5  # Tunnel id. Deliver what is queued, then hang up. The id is free again.
# From the sandbox.
STDOUT = 16
STDERR = 17
END = 18  # The call's seal, REPORT, then the result or the error's text.
PONG = 19
OPEN = 20  # Tunnel id, port.
RESET = 21  # Tunnel id. The tool takes no more bytes.
# Both ways.
FILE = 32  # A path, a zero byte, and the file's next bytes.
DATA = 33  # Tunnel id, bytes. No more than the sender has credit for.
EOF = 34  # Tunnel id.
CREDIT = 35  # Tunnel id, a count of bytes that were consumed.
EXECUTABLE = 48  # The path of the file that was just sent.
# From the sandbox, about its work folder.
LINK = 49  # A path, a zero byte, and the link's target.
REMOVED = 50  # A path.
NOTE = 55  # A sentence for the caller.
# Only in a workspace, whose calls run side by side.
WORKSPACE = 51  # To it: marshalled limits. Once, between calls. It then takes the kinds below.
PROGRAM = 52  # To it: as SETUP, for a tool that calls will name.
STREAM = 53  # Both ways: the id of a call or a transfer, then one frame of it.
STOP_PROCESSES = 54  # To it: kill every process, and keep the files.
WAKE = 62  # To it: a call is about to come.
CPU_USED = 61  # From it: the CPU microseconds that its processes have used since it last said.
# Only inside STREAM.
OUTPUT_CUT = 56  # From it: STDOUT or STDERR as one byte, then what to show in place of the gap.
STATE_RESET = 57  # From it: the tool's worker has been lost.
EXPORT = 58  # To it: asks for the next ARCHIVE frame. Any payload includes pip's packages.
ARCHIVE = 59  # Both ways: more of a tar file of the work folder, or nothing at its end.
TRANSFER_END = 60  # From it: why an export or import failed, or nothing if it did not.

# Verdicts: how the call ended, as far as the sandbox can tell. FAILED_FOR_NOW is a transient
# failure, and UNFIT_RESULT a result that cannot be converted to the response type.
RETURNED = 0
FAILED = 1
FAILED_FOR_NOW = 2
EXITED = 3
UNFIT_RESULT = 4
# The worker can give the verdicts above. These two are the supervisor's alone.
LARGE_RESULT = 5
STOPPED = 6

# Bits for the limits that the call hit.
HIT_TIME = 1
HIT_CPU = 2
HIT_MEMORY = 4
HIT_PROCESSES = 8
HIT_SCRATCH = 16
HIT_FILES = 32
HIT_WORKSPACE_CPU = 64

HEADER = Struct("!BI")
# Verdict, hits, whether another call can follow, exit code (or -1), CPU microseconds, peak bytes.
REPORT = Struct("!BB?hQQ")
STREAM_HEADER = Struct("!IBI")  # A stream's id, then HEADER.
ID = Struct("!I")
ID_AND_NUMBER = Struct("!II")

# A seal is a random value that the tool never sees, and that END must repeat. Some kernels let a
# tool write to the channel through /proc, and it must not be able to forge the end of its call.
SEAL_BYTES = 8
CHUNK_BYTES = 256 * 1024
WINDOW_BYTES = 1024 * 1024
MAX_OPEN_TUNNELS = 64
MAX_NOTES = 10
MAX_NOTE_BYTES = 2000
MAX_LINKS = 1000
MAX_REMOVED = 10_000
# How long a tool may take to load in a workspace that is already open.
LOAD_SECONDS = 60
GARBAGE = b"The tool wrote garbage to its supervisor's descriptor."


class BadFrame(ValueError):
    """The other side broke the protocol."""


def encode(kind: int, *parts: bytes | memoryview) -> bytes:
    """The parts of the payload are copied only once."""
    return b"".join((HEADER.pack(kind, sum(map(len, parts))), *parts))


def read_reply(verdict: int, reply: bytes, result_bytes: int) -> tuple[int, bytes, int]:
    """The verdict, body and exit code (or -1) in a worker's reply: a status, then a body."""
    if verdict >= LARGE_RESULT or not reply:
        raise BadFrame
    status, body = reply[0], reply[1:]
    if len(body) > result_bytes:
        return LARGE_RESULT, b"", -1
    has_exited = verdict != RETURNED and (status or verdict == EXITED)
    return verdict, body, status if has_exited else -1


class Decoder:
    """Cuts a stream into frames, holding at most one unfinished frame."""

    def __init__(self, max_payload: int = 2**32, header: Struct = HEADER) -> None:
        self._max_payload = max_payload
        self._header = header
        self._held = bytearray()
        self._needed = 0

    def missing_bytes(self) -> int:
        """How many more bytes the next frame needs, at least."""
        return self._needed - len(self._held)

    def feed(self, received: bytes) -> list[tuple[int, bytes]]:
        if self._held:
            self._held += received
            if len(self._held) < self._needed:
                return []
            data, self._held = memoryview(self._held), bytearray()
        else:
            data = memoryview(received)
        frames = []
        header, start = self._header, 0
        while True:
            end = body = start + header.size
            if body <= len(data):
                kind, length = header.unpack_from(data, start)
                if length > self._max_payload:
                    raise BadFrame(f"a frame of {length:,} bytes")
                end += length
            if end > len(data):
                break
            frames.append((kind, data[body:end].tobytes()))
            start = end
        self._held += data[start:]
        self._needed = end - start
        return frames


class Window:
    """The receiving half of a tunnel's flow control: when to give credit back."""

    def __init__(self) -> None:
        self._owed = 0

    def consumed(self, count: int) -> int:
        """The credit to send now, or 0 while it is not yet worth a frame."""
        self._owed += count
        if self._owed < CHUNK_BYTES:
            return 0
        credit, self._owed = self._owed, 0
        return credit
