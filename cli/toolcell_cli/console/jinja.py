"""The Jinja environment for the console. It escapes HTML and shows invisible characters."""

import json
import re
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from toolcell import Outcome
from toolcell.v1 import record_pb2
from toolcell_cli import output, review, waterfall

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
    templates.globals["base"] = base
    templates.filters.update(
        clipped=clipped,
        duration=waterfall.duration,
        effect=lambda effect: record_pb2.Effect.Name(effect).removeprefix("EFFECT_"),
        fields=fields,
        outcome=Outcome.from_proto,
        percent=lambda share: f"{share * 100:.3f}%",
        segment=lambda text: quote(text, safe=""),
        tone=lambda name: _TONES.get(name, "bad"),
        when=output.local_time,
    )
    return templates


def visible(value: object) -> object:
    """A browser draws nothing for some characters, which could hide text from an approver."""
    if isinstance(value, Markup) or not isinstance(value, str | bytes):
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
