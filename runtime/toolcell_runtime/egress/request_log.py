"""Keeps one call's HTTP requests for the ledger: method, path, status and sizes."""

import contextlib
import re
import time
from collections.abc import Callable, Iterable, Iterator

from toolcell.v1.record_pb2 import HttpRequest, HttpRequests
from toolcell_runtime.egress.addresses import HostPort
from toolcell_runtime.egress.usage import EgressError

MAX_REQUESTS = 1000
MAX_PATH_CHARACTERS = 2048

_MAX_METHOD_CHARACTERS = 32
# Credentials that a tool was handed by a server or a caller, and that no mask therefore knows.
_CREDENTIAL = re.compile(
    r"(^\w+://)[^/?]*(?=@)"
    r"|([?&](?:(?:access|refresh|id)_token|api[_-]?key|client_secret|password|sig"
    r"|(?:x-amz-|x-goog-)?signature|x-amz-security-token)=)[^&]+",
    re.IGNORECASE,
)


class RequestLog:
    """Owned by one broker. It masks secrets, and counts the requests that it has no room for."""

    def __init__(self, mask: Callable[[bytes], bytes]) -> None:
        self._mask = mask
        self._requests: list[HttpRequest] = []
        self._omitted = 0

    @property
    def empty(self) -> bool:
        return not (self._requests or self._omitted)

    @property
    def unfinished(self) -> list[HttpRequest]:
        return [each for each in self._requests if not each.end_unix_nano]

    @contextlib.contextmanager
    def recording(
        self, method: str, endpoint: HostPort, upstream: str, path: str
    ) -> Iterator[HttpRequest]:
        """The block fills in the status and the sizes, and the end time if all goes well."""
        request = HttpRequest(port=endpoint.port, upstream=upstream, start_unix_nano=time.time_ns())
        if self._keep(request):
            # Masked before it is cut, so that no part of a secret stays.
            path = _CREDENTIAL.sub(r"\1\2[secret]", self._masked(path))
            request.path = path[:MAX_PATH_CHARACTERS]
            request.path_cut = len(path) > MAX_PATH_CHARACTERS
            request.method = self._masked(method) if len(method) <= _MAX_METHOD_CHARACTERS else "?"
            request.host = self._masked(endpoint.host)
        reason = "The tool stopped waiting for it."
        try:
            yield request
        except EgressError as error:
            reason = self._masked(str(error))
            raise
        finally:
            if not request.end_unix_nano:
                request.reason, request.end_unix_nano = reason, time.time_ns()

    def adopt(self, requests: Iterable[HttpRequest]) -> None:
        """Also lists another log's requests, which may still change."""
        for request in requests:
            self._keep(request)

    def copy(self) -> HttpRequests:
        return HttpRequests(requests=self._requests, omitted=self._omitted)

    def take_ended(self) -> HttpRequests:
        """Removes the requests that have ended, which makes room for more."""
        ended = (each for each in self._requests if each.end_unix_nano)
        taken = HttpRequests(requests=ended, omitted=self._omitted)
        self._requests, self._omitted = self.unfinished, 0
        return taken

    def put_back(self, taken: HttpRequests) -> None:
        later, self._requests = self._requests, []
        self._omitted += taken.omitted
        self.adopt((*taken.requests, *later))

    def _keep(self, request: HttpRequest) -> bool:
        if has_room := len(self._requests) < MAX_REQUESTS:
            self._requests.append(request)
        else:
            self._omitted += 1
        return has_room

    def _masked(self, text: str) -> str:
        return self._mask(text.encode()).decode()
