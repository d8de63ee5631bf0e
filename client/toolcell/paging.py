"""Reads every page of a list RPC. Both functions advance the request's `page_token`."""

from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any


def pages(rpc: Callable[[Any], Any], request: Any) -> Iterator[Any]:
    yield (page := rpc(request))
    while page.next_page_token:
        request.page_token = page.next_page_token
        yield (page := rpc(request))


async def async_pages(rpc: Callable[[Any], Any], request: Any) -> AsyncIterator[Any]:
    yield (page := await rpc(request))
    while page.next_page_token:
        request.page_token = page.next_page_token
        yield (page := await rpc(request))
