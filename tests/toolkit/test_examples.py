"""The examples as shipped, with only their upstreams' origins moved to loopback."""

import re
import runpy
import shutil
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from tests.egress.servers import http_server, reply
from tests.harness import serving

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name, tmp_path, origin="", env=None):
    folder = shutil.copytree(EXAMPLES / name, tmp_path / name)
    for script in folder.glob("make_*.py"):
        runpy.run_path(str(script))
    config = re.sub(r"https://[^/]+", origin, (folder / "toolcell.toml").read_text())
    return serving(folder, f"{config}\n[sandbox]\nwarm = 1\n", env)


def asked(request):
    return {name: value for name, [value] in parse_qs(urlsplit(request.target).query).items()}


def test_weather_finds_the_city_and_then_its_weather(tmp_path):
    lisbon = {"name": "Lisbon", "country": "Portugal", "latitude": 38.7, "longitude": -9.1}
    now = {"temperature_2m": 17.5, "wind_speed_10m": 12, "weather_code": 61}
    with http_server() as api, example("weather", tmp_path, api.url) as rt:
        api.routes["/v1/search"] = lambda request: reply(
            {"results": [lisbon]} if asked(request)["name"] == "Lisbon" else {}
        )
        api.routes["/v1/forecast"] = reply({"current": now})
        assert rt.client().call("get_weather", {"city": "Lisbon"}).result == {
            "place": "Lisbon, Portugal",
            "conditions": "rain",
            "temperature_c": 17.5,
            "wind_kmh": 12,
        }
        assert asked(api.requests[-1])["latitude"] == "38.7"
        assert "No city" in rt.client().call("get_weather", {"city": "Atlantis"}).error


def test_a_stock_price_feeds_calculate(tmp_path):
    def quote(request):
        if request.headers["X-Finnhub-Token"] != "finnhub-key":
            return reply(status=401)
        return reply({"c": 187.44, "pc": 185} if asked(request)["symbol"] == "ACME" else {"c": 0})

    env = {"FINNHUB_API_KEY": "finnhub-key"}
    with http_server() as api, example("stocks", tmp_path, api.url, env) as rt:
        api.routes["/api/v1/quote"], call = quote, rt.client().call
        price = call("get_stock_price", {"symbol": "acme"}).result["price"]
        assert call("calculate", {"expression": f"15 * {price}"}).result == {"value": "2811.6"}
        assert "no price" in call("get_stock_price", {"symbol": "NONE"}).error


def test_products_and_museums_are_found_in_sqlite(tmp_path):
    with example("search", tmp_path) as rt:
        call = rt.client().call
        found = call("search_products", {"query": 'wireless "headphone', "max_price": 100}).result
        assert found["products"][0]["name"] == "Wireless earbuds"
        assert max(product["price"] for product in found["products"]) <= 100
        found = call("search_museums", {"city": "new york", "subject": "dinosaur"}).result
        assert [each["name"] for each in found["museums"]] == ["American Museum of Natural History"]
