"""The Jinja environment for the console. It escapes HTML and shows invisible characters."""

import json
import re
from collections.abc import Mapping
from functools import cache, partial
from urllib.parse import quote, urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined, pass_context
from jinja2.runtime import Context
from markupsafe import Markup, escape

from toolcell import Outcome
from toolcell.v1 import record_pb2
from toolcell_cli import figures, review, waterfall
from toolcell_cli.audit import activity
from toolcell_cli.console import charts, clock

MAX_SHOWN = 200_000

_BETWEEN_BREAKS = re.compile(r"(?:[^\t\r\n]+|\r(?!\n))+")
_TONES = {
    "OK": "good",
    "NO_ERRORS": "good",
    "REPEATED": "running",
    "PENDING_APPROVAL": "waiting",
    "RUNNING": "running",
}


def environment(base: str) -> Environment:
    templates = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=visible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(
        base=base,
        figures=figures,
        hosts=activity.hosts,
        link=partial(_link, base),
        periods=clock.PERIODS,
        slower_than=charts.slower_than,
        zone_options=_zone_options,
    )
    templates.filters.update(
        clipped=clipped,
        duration=waterfall.duration,
        effect=lambda effect: record_pb2.Effect.Name(effect).removeprefix("EFFECT_"),
        fields=fields,
        outcome=Outcome.from_proto,
        percent=lambda share: f"{share * 100:.3f}%",
        segment=lambda text: quote(text, safe=""),
        tone=lambda name: _TONES.get(name, "bad"),
        when=_when,
    )
    return templates


def _link(base: str, path: str, *queries: Mapping[str, str]) -> Markup:
    """A page's address. Later values replace earlier ones, and empty ones are left out."""
    merged = {name: value for query in queries for name, value in query.items()}
    text = urlencode({name: value for name, value in merged.items() if value}, safe=":@")
    return escape(f"{base}{path}{'?' * bool(text)}{text}")


@pass_context
def _when(context: Context, unix_nano: int) -> str:
    return str(context["clock"].full(unix_nano))


@cache
def _zone_options() -> Markup:
    return Markup().join(
        Markup('<option value="{}">').format(z) for z in clock.zone_names().values()
    )


def visible(value: object) -> object:
    """A browser draws nothing for some characters, which could hide text from an approver."""
    if isinstance(value, Markup) or not isinstance(value, str | bytes):
        return value
    if isinstance(value, str) and value.isascii() and value.isprintable():
        return value
    return _BETWEEN_BREAKS.sub(lambda found: review.visible(found[0]), _decoded(value))


def clipped(value: str | bytes, most: int = MAX_SHOWN) -> str:
    text = _decoded(value)
    return text if len(text) <= most else f"{text[:most]}… ({len(text) - most:,} more characters)"


def fields(json_text: str) -> list[tuple[str, str]]:
    """A JSON object's members as (name, readable value). Any other text is returned whole."""
    try:
        members = json.loads(json_text or "{}").items()
        return [(name, _readable(value)) for name, value in members]
    except (ValueError, AttributeError, RecursionError):
        return [("as sent", json_text)]


def _decoded(value: str | bytes) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value


def _readable(value: object) -> str:
    if isinstance(value, str) and value.strip():
        return value
    line = json.dumps(value, ensure_ascii=False)
    return line if len(line) <= 80 else json.dumps(value, ensure_ascii=False, indent=2)
