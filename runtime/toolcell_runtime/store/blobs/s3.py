"""Holds chunks in an S3-compatible bucket, through obstore."""

import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import TYPE_CHECKING, TypeVar

from obstore.exceptions import BaseError
from obstore.store import S3Store

from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.store.blobs.backends import Backend, relative_path
from toolcell_runtime.store.config import BucketConfig

if TYPE_CHECKING:
    from obstore.store import S3Config

_REQUESTS_AT_ONCE = 16
_REQUEST_TIME = timedelta(seconds=30)
_RETRY_TIME = timedelta(seconds=10)

_T = TypeVar("_T")


class Bucket(Backend):
    """One object for each chunk. Chunks from before the bucket was set are still in `earlier`."""

    def __init__(self, config: BucketConfig, store_id: str, earlier: Backend) -> None:
        self._earlier = earlier
        # Otherwise even one object is deleted with DeleteObjects, which some servers do not have.
        options: S3Config = {"disable_bulk_delete": True}
        if config.endpoint:
            options["endpoint"] = config.endpoint
        if config.region:
            options["region"] = config.region
        try:
            self._bucket = S3Store(
                config.bucket,
                prefix=f"{config.prefix.strip('/')}/{store_id}".lstrip("/"),
                config=options,
                client_options={
                    "allow_http": config.endpoint.startswith("http://"),
                    "timeout": _REQUEST_TIME,
                },
                retry_config={"max_retries": 4, "retry_timeout": _RETRY_TIME},
            )
        except (BaseError, ValueError) as error:
            raise SetupError(f"[store.s3] cannot be used: {_summary(error)}") from None
        self._threads = ThreadPoolExecutor(_REQUESTS_AT_ONCE, "s3")

    def write(self, chunks: Mapping[str, bytes]) -> None:
        self._each(chunks, lambda id_: self._bucket.put(relative_path(id_), chunks[id_]), must=True)

    def read(self, ids: Sequence[str]) -> dict[str, bytes]:
        found = self._each(ids, lambda id_: bytes(self._bucket.get(relative_path(id_)).bytes()))
        absent = [chunk_id for chunk_id in ids if chunk_id not in found]
        return found | self._earlier.read(absent) if absent else found

    def present(self, ids: Sequence[str]) -> set[str]:
        return set(self._each(ids, lambda id_: self._bucket.head(relative_path(id_))))

    def delete(self, ids: Sequence[str]) -> None:
        self._earlier.delete(ids)  # First, since it refuses while a backup is being made.
        self._each(ids, lambda id_: self._bucket.delete(relative_path(id_)))

    def check(self) -> None:
        """Makes each kind of request once, for an object of its own."""
        ids = [f"test{secrets.token_hex(16)}"]
        self.present(ids)  # S3 refuses this for an absent object, unless the bucket may be listed.
        self.write(dict.fromkeys(ids, b"test"))
        try:
            self._each(ids, lambda id_: self._bucket.get(relative_path(id_)).bytes(), must=True)
        finally:
            self._each(ids, lambda id_: self._bucket.delete(relative_path(id_)))

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._earlier.close()

    def _each(
        self, ids: Iterable[str], request: Callable[[str], _T], must: bool = False
    ) -> dict[str, _T]:
        """Makes the requests side by side. Unless `must`, it skips objects that are not found."""
        requests = {chunk_id: self._threads.submit(request, chunk_id) for chunk_id in ids}
        answers = {}
        for chunk_id, answer in requests.items():
            try:
                answers[chunk_id] = answer.result()
            except (BaseError, FileNotFoundError) as error:
                if must or not isinstance(error, FileNotFoundError):
                    for other in requests.values():
                        other.cancel()
                    raise OSError(_summary(error)) from None
        return answers


def _summary(error: Exception) -> str:
    """obstore follows its message with a dump of the error's fields."""
    return str(error).partition("\n\n")[0]
