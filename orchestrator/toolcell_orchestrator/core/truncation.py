"""Truncates text and JSON to a number of characters, and marks what was left out."""

from itertools import islice

from toolcell_orchestrator.core.messages import to_json

_MIN_KEYS = 24
_MAX_DEPTH = 32
_MIN_TEXT = 40


def truncate_text(text: str, limit: int) -> str:
    """Cuts out the middle. The end is kept because a traceback names its error there."""
    if len(text) <= limit:
        return text
    note = f" … [{len(text)} characters in all] … "
    room = limit - len(note)
    if room <= 0:
        return text[:limit]
    return text[: room - room // 3] + note + text[len(text) - room // 3 :]


def truncate_json(value: object, limit: int) -> object:
    """A copy that fits `limit` characters of JSON, with the same keys and each list's start."""
    scale = limit
    while scale:
        trimmed = _trim(value, max(1, scale // 16), max(_MIN_TEXT, scale), _MAX_DEPTH)
        size = len(to_json(trimmed))
        if size <= limit:
            return trimmed
        # Shrinks by up to half, so that a huge value takes few passes.
        scale = min(scale * 9 // 10, max(scale // 2, scale * limit // size))
    for depth in (4, 3, 2, 1):
        if len(to_json(trimmed := _trim(value, 1, _MIN_TEXT, depth))) <= limit:
            return trimmed
    # Quoting the text can double it.
    return truncate_text(to_json(value), (limit - 2) // 2)


def _trim(value: object, items: int, chars: int, depth: int) -> object:
    if isinstance(value, str):
        return truncate_text(value, chars)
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
