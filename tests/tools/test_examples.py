"""The examples as shipped, in one runtime, with their upstreams' origins moved to loopback."""

import re
import runpy
import shutil
import tomllib
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest

from tests.egress.servers import http_server, reply
from tests.harness import serving

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def api():
    with http_server() as server:
        yield server


@pytest.fixture(scope="module")
def call(api, tmp_path_factory):
    folder, tools, config = tmp_path_factory.mktemp("examples"), [], ""
    for name in ("weather", "stocks", "search"):
        example = shutil.copytree(EXAMPLES / name, folder / name)
        for script in example.glob("make_*.py"):
            runpy.run_path(str(script))
        text = (example / "toolcell.toml").read_text()
        tools += [f"{name}/{each}" for each in tomllib.loads(text)["tool_folders"]]
        text = re.sub(r'(?m)^(folders\.\w+ = ")', rf"\1{name}/", text)
        config += re.sub(r"(?m)^tool_folders = .*", "", text)
    config = f"tool_folders = {tools}\nsandbox.warm = 1\n" + re.sub(
        r"https://[^/]+", api.url, config
    )
    with serving(folder, config, {"FINNHUB_API_KEY": "finnhub-key"}) as rt:
        yield rt.client().call


def asked(request):
    return {name: value for name, [value] in parse_qs(urlsplit(request.target).query).items()}


def test_weather_finds_the_city_and_then_its_weather(api, call):
    lisbon = {"name": "Lisbon", "country": "Portugal", "latitude": 38.7, "longitude": -9.1}
    now = {"temperature_2m": 17.5, "wind_speed_10m": 12, "weather_code": 61}
    api.routes["/v1/search"] = lambda request: reply(
        {"results": [lisbon]} if asked(request)["name"] == "Lisbon" else {}
    )
    api.routes["/v1/forecast"] = reply({"current": now})
    assert call("get_weather", {"city": "Lisbon"}).result == {
        "place": "Lisbon, Portugal",
        "conditions": "rain",
        "temperature_c": 17.5,
        "wind_kmh": 12,
    }
    assert asked(api.requests[-1])["latitude"] == "38.7"
    assert "No city" in call("get_weather", {"city": "Atlantis"}).error


def test_a_stock_price_feeds_calculate(api, call):
    def quote(request):
        if request.headers["X-Finnhub-Token"] != "finnhub-key":
            return reply(status=401)
        return reply({"c": 187.44, "pc": 185} if asked(request)["symbol"] == "ACME" else {"c": 0})

    api.routes["/api/v1/quote"] = quote
    price = call("get_stock_price", {"symbol": "acme"}).result["price"]
    assert call("calculate", {"expression": f"15 * {price}"}).result == {"value": "2811.6"}
    assert "no price" in call("get_stock_price", {"symbol": "NONE"}).error


def test_products_and_museums_are_found_in_sqlite(call):
    found = call("search_products", {"query": 'wireless "headphone', "max_price": 100}).result
    assert found["products"][0]["name"] == "Wireless earbuds"
    assert max(product["price"] for product in found["products"]) <= 100
    found = call("search_museums", {"city": "new york", "subject": "dinosaur"}).result
    assert [each["name"] for each in found["museums"]] == ["American Museum of Natural History"]
