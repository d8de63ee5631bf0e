from types import SimpleNamespace

from toolcell.paging import async_pages, pages

NEXT_TOKEN = {"": "second", "second": "third", "third": ""}


def rpc(request):
    return SimpleNamespace(asked=request.page_token, next_page_token=NEXT_TOKEN[request.page_token])


def test_every_page_is_read_once():
    request = SimpleNamespace(page_token="")
    assert [page.asked for page in pages(rpc, request)] == ["", "second", "third"]


async def test_every_page_is_read_once_with_asyncio():
    async def async_rpc(request):
        return rpc(request)

    request = SimpleNamespace(page_token="")
    assert [page.asked async for page in async_pages(async_rpc, request)] == ["", "second", "third"]
