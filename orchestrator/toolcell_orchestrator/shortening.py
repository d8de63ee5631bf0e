"""Fits JSON into a number of characters and keeps its shape: keys, counts and first items."""

from itertools import islice

from toolcell_orchestrator.messages import to_json

_MIN_KEYS = 24
_MAX_DEPTH = 32
_MIN_TEXT = 40


def clip(text: str, limit: int) -> str:
    """Keeps the end too, which is where a traceback names its error."""
    if len(text) <= limit:
        return text
    note = f" … [{len(text)} characters in all] … "
    room = limit - len(note)
    if room <= 0:
        return text[:limit]
    return text[: room - room // 3] + note + text[len(text) - room // 3 :]


def shorten(value: object, limit: int) -> object:
    """A value of the same shape whose JSON has at most `limit` characters."""
    scale = limit
    while scale:
        trimmed = _trim(value, max(1, scale // 16), max(_MIN_TEXT, scale), _MAX_DEPTH)
        size = len(to_json(trimmed))
        if size <= limit:
            return trimmed
        # Far too big halves the scale, so that a huge value takes few passes.
        scale = min(scale * 9 // 10, max(scale // 2, scale * limit // size))
    for depth in (4, 3, 2, 1):
        if len(to_json(trimmed := _trim(value, 1, _MIN_TEXT, depth))) <= limit:
            return trimmed
    # Quoting the text can double it.
    return clip(to_json(value), (limit - 2) // 2)


def _trim(value: object, items: int, chars: int, depth: int) -> object:
    if isinstance(value, str):
        return clip(value, chars)
    if isinstance(value, list) and value:
        kept = [_trim(item, items, chars, depth - 1) for item in value[: items if depth else 0]]
        if len(kept) < len(value):
            kept.append(f"… {len(value) - len(kept)} more items, {len(value)} in all")
        return kept
    if isinstance(value, dict):
        pairs = islice(value.items(), max(items, _MIN_KEYS) if depth else 0)
        fields = {key: _trim(item, items, chars, depth - 1) for key, item in pairs}
        if len(fields) < len(value):
            fields["…"] = f"{len(value) - len(fields)} more keys, {len(value)} in all"
        return fields
    return value
