"""Makes an upstream's response safe for a sandbox: decoded, then masked, in head and body."""

import zlib
from collections.abc import Callable, Iterator

import h11

from toolcell_runtime.egress.connections import READ_BYTES
from toolcell_runtime.egress.masks import Masker, Masks
from toolcell_runtime.egress.messages import HOP_BY_HOP, end_to_end, framing, tokens
from toolcell_runtime.egress.usage import EgressError

# A session cookie is a credential too. The others describe bytes that the tool does not get.
_DROPPED_HEADERS = HOP_BY_HOP | {
    *(b"set-cookie", b"set-cookie2", b"content-encoding", b"accept-ranges"),
    *(b"content-md5", b"digest", b"content-digest", b"repr-digest"),
}
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


class ResponseMasker:
    """For one response. `spend` is told of each decompressed piece, so that a bomb meets a cap."""

    def __init__(
        self,
        method: bytes,
        response: h11.Response,
        masks: Masks,
        count_bytes: Callable[[int], None],
    ) -> None:
        if response.status_code == 206:
            raise EgressError("The upstream sent part of a response, which cannot be checked.", 502)
        codings = [name for name in tokens(response, b"content-encoding") if name != b"identity"]
        if codings not in ([], [b"gzip"], [b"x-gzip"], [b"deflate"]):
            raise EgressError("The upstream used a content encoding that cannot be checked.", 502)
        self._inflater = zlib.decompressobj(_GZIP_OR_ZLIB) if codings else None
        self._inflating = False
        self._masker = Masker(masks)
        self._count_bytes = count_bytes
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
            self._count_bytes(len(piece))
            yield self._masker.feed(piece)
            data = self._inflater.unconsumed_tail if self._inflating else self._inflater.unused_data
            if not data and not (self._inflating and piece):
                return

    def finish(self) -> bytes:
        """Only for a body that is whole: the tail of a cut one could be the start of a secret."""
        if self._inflating:
            raise EgressError("The upstream's compressed response ended early.", 502)
        return self._masker.flush()
