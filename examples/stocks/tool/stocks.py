import json
from urllib.error import HTTPError
from urllib.request import urlopen

from toolcell_tool import ToolError, upstream_url


def get_stock_price(symbol: str) -> dict[str, float]:
    # There is no key here: the broker adds it, outside the sandbox.
    try:
        with urlopen(f"{upstream_url('finnhub')}/quote?symbol={symbol.upper()}") as response:
            quote = json.load(response)
    except HTTPError as error:
        raise ToolError(f"Finnhub: {error}", transient=error.code >= 500) from None
    if not quote.get("c"):  # Finnhub answers an unknown symbol with zeros
        raise ToolError(f"There is no price for {symbol}. Check the ticker symbol.")
    return {"price": quote["c"], "previous_close": quote["pc"]}
