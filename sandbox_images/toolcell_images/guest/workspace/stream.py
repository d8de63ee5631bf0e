"""One call's, or one transfer's, share of the channel."""

from __future__ import annotations

from .. import frames

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..channel import Channel


class Stream:
    """Sends frames inside STREAM frames that carry its id."""

    def __init__(self, channel: Channel, id: int) -> None:
        self.id = id
        self.seal = b""
        self._channel = channel

    def send(self, kind: int, *parts: bytes) -> None:
        header = frames.STREAM_HEADER.pack(self.id, kind, sum(map(len, parts)))
        self._channel.send(frames.STREAM, header, *parts)

    def note(self, text: str) -> None:
        self.send(frames.NOTE, text.encode(errors="backslashreplace"))

    def end(
        self,
        verdict: int,
        body: bytes = b"",
        *,
        hits: int = 0,
        exit_code: int = -1,
        cpu: int = 0,
        peak: int = 0,
    ) -> None:
        report = frames.REPORT.pack(verdict, hits, True, exit_code, cpu, peak)
        self.send(frames.END, self.seal, report, body)
