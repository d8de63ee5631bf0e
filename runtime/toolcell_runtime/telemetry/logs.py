"""The runtime's log: one line for each event, as JSON or text, with secrets masked."""

import logging
import re
import sys
from collections.abc import Callable
from datetime import UTC, datetime

import msgspec

from toolcell_runtime.telemetry import timeline
from toolcell_runtime.telemetry.call_trace import CallTrace

Mask = Callable[[bytes], bytes]

_calls = logging.getLogger("toolcell_runtime.calls")
_OURS = ("toolcell", "toolcell_runtime")
# Callers and tools choose some of the text, which must not forge a line or hold terminal escapes.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def set_up_logging(json: bool, mask: Mask) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(JsonLines(mask) if json else TextLines(mask))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    for name in _OURS:
        logging.getLogger(name).setLevel(logging.INFO)


def log_call(trace: CallTrace) -> None:
    if not _calls.isEnabledFor(logging.INFO):
        return
    # Made by hand, to skip the search of the stack and to carry the time of the call.
    record = logging.LogRecord(_calls.name, logging.INFO, "", 0, "call", None, None)
    record.created = trace.end / 1e9
    record.fields = {
        "tool": trace.tool,
        "outcome": trace.outcome,
        "status": "" if trace.status == "OK" else trace.status,
        "limit": trace.limit,
        "duration_ms": round((trace.end - trace.start) / 1e6, 2),
        "caller": trace.caller,
        "call_id": trace.call_id,
        "trace_id": trace.trace_id,
        "span_id": trace.span_id,
    }
    _calls.handle(record)


class _MaskingFormatter(logging.Formatter):
    """Add fields to a line with `extra={"fields": {...}}`."""

    def __init__(self, mask: Mask) -> None:
        super().__init__()
        self._mask = mask

    def entry(self, record: logging.LogRecord) -> dict[str, object]:
        fields = {"message": record.getMessage(), **getattr(record, "fields", {})}
        call = timeline.current.get()
        # A task that a call started inherits its timeline, and can outlive it.
        if call and not call.finished and "trace_id" not in fields:
            fields.update(trace_id=call.trace_id, span_id=call.span_id)
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        return {key: self._masked(value) for key, value in fields.items() if value != ""}

    def _masked(self, value: object) -> object:
        """Comes before escaping, which would change how a secret is spelt."""
        if value is None or isinstance(value, int | float):
            return value
        return self._mask(str(value).encode(errors="backslashreplace")).decode(errors="replace")


class JsonLines(_MaskingFormatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "logger": record.name,
            **self.entry(record),
        }
        return _escaped(msgspec.json.encode(line).decode())


class TextLines(_MaskingFormatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = self.entry(record)
        message = str(entry.pop("message", ""))
        more = str(entry.pop("exception", ""))
        entry.pop("span_id", None)
        first, *rest = message.split("\n") + (more.split("\n") if more else [])
        head = [self.formatTime(record, "%H:%M:%S"), f"{record.levelname.lower():7}", first]
        line = " ".join(head + [f"{key}={_quoted(str(value))}" for key, value in entry.items()])
        return "\n    ".join(map(_escaped, [line, *rest]))


def _quoted(text: str) -> str:
    return msgspec.json.encode(text).decode() if " " in text or '"' in text else text


def _escaped(text: str) -> str:
    return _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
