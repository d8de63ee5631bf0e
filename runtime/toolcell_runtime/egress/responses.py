"""Masks secrets in an upstream's response, head and body, before it reaches a sandbox."""

import zlib
from collections.abc import Iterator

import h11

from toolcell_runtime.egress.connections import READ_BYTES
from toolcell_runtime.egress.masks import Masker, Masks
from toolcell_runtime.egress.messages import HOP_BY_HOP, end_to_end, framing, header_values
from toolcell_runtime.egress.usage import EgressError, EgressUsage

# A session cookie is a credential too. The others describe bytes that the tool does not get.
_DROPPED_HEADERS = HOP_BY_HOP | {
    *(b"set-cookie", b"set-cookie2", b"content-encoding", b"accept-ranges"),
    *(b"content-md5", b"digest", b"content-digest", b"repr-digest"),
}
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


class ResponseMasker:
    """Decompresses and masks one response. Decompressed bytes count towards the traffic limit."""

    def __init__(
        self, method: bytes, response: h11.Response, masks: Masks, usage: EgressUsage
    ) -> None:
        if response.status_code == 206:
            raise EgressError("The upstream sent part of a response, which cannot be checked.", 502)
        codings = [
            name for name in header_values(response, b"content-encoding") if name != b"identity"
        ]
        if codings not in ([], [b"gzip"], [b"x-gzip"], [b"deflate"]):
            raise EgressError("The upstream used a content encoding that cannot be checked.", 502)
        self._inflater = zlib.decompressobj(_GZIP_OR_ZLIB) if codings else None
        self._inflating = False
        self._masker = Masker(masks)
        self._usage = usage
        headers = [
            (name, masks.mask(value))
            for name, value in end_to_end(response, _DROPPED_HEADERS)
            if masks.mask(name) == name
        ]
        if not codings and (masks.empty or method == b"HEAD"):
            headers += framing(response)
        self.head = h11.Response(
            status_code=response.status_code, reason=masks.mask(response.reason), headers=headers
        )

    def feed(self, data: bytes) -> Iterator[bytes]:
        if self._inflater is None:
            yield self._masker.feed(data)
            return
        while True:
            if self._inflater.eof:  # gzip may have several members
                self._inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
            try:
                piece = self._inflater.decompress(data, READ_BYTES)
            except zlib.error:
                raise EgressError("The upstream's compressed response is corrupt.", 502) from None
            self._inflating = not self._inflater.eof
            self._usage.count_bytes(len(piece))
            yield self._masker.feed(piece)
            data = self._inflater.unconsumed_tail if self._inflating else self._inflater.unused_data
            if not data and not (self._inflating and piece):
                return

    def finish(self) -> bytes:
        """Returns the held-back end. Call it only for a complete body: a cut may split a secret."""
        if self._inflating:
            raise EgressError("The upstream's compressed response ended early.", 502)
        return self._masker.flush()
