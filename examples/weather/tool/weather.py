import json
from typing import Any
from urllib.parse import urlencode
from urllib.request import urlopen

from toolcell_tool import ToolError, upstream_url

# The highest WMO weather code of each kind.
CONDITIONS = {
    1: "clear",
    2: "partly cloudy",
    3: "overcast",
    48: "fog",
    57: "drizzle",
    67: "rain",
    77: "snow",
    82: "rain showers",
    86: "snow showers",
    99: "thunderstorm",
}


def get_weather(city: str, country_code: str = "") -> dict[str, Any]:
    country = {"countryCode": country_code.upper()} if country_code else {}
    places = fetch("geocoding", "/search", name=city, **country).get("results")
    if not places:
        raise ToolError(f"No city is called {city!r}. Give its name alone, without a country.")
    place = places[0]
    now = fetch(
        "forecast",
        "/forecast",
        latitude=place["latitude"],
        longitude=place["longitude"],
        current="temperature_2m,wind_speed_10m,weather_code",
    )["current"]
    return {
        "place": ", ".join(place[part] for part in ("name", "admin1", "country") if part in place),
        "conditions": next(name for top, name in CONDITIONS.items() if now["weather_code"] <= top),
        "temperature_c": now["temperature_2m"],
        "wind_kmh": now["wind_speed_10m"],
    }


def fetch(upstream: str, path: str, **query: Any) -> Any:
    with urlopen(f"{upstream_url(upstream)}{path}?{urlencode(query)}") as response:
        return json.load(response)
