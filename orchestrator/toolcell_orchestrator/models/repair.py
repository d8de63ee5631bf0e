"""Repairs a model's tool calls, so that each can be answered and sent back in the history."""

import hashlib
import re
import uuid
from collections.abc import Container
from contextlib import suppress

import msgspec

from toolcell_orchestrator.core.messages import Finish, Reply

MAX_CALLS_PER_TURN = 64
_MAX_ID_LENGTH = 64
_CUT_OFF = (
    "Your reply was cut off, so this call did not run. Send it again with shorter arguments, or "
    "in smaller steps."
)
_OBJECT = msgspec.json.Decoder(dict)


def is_object(text: str) -> bool:
    return not _why_not_an_object(text)


def _why_not_an_object(text: str) -> str:
    try:
        _OBJECT.decode(text)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        return str(error)
    return ""


def _unwrapped(arguments: str) -> str:
    """Turns empty text or null into "{}", and an object in quotes into that object."""
    arguments = arguments.strip()
    if arguments.startswith('"'):
        with suppress(msgspec.DecodeError):
            arguments = msgspec.json.decode(arguments, type=str).strip()
    return "{}" if arguments in ("", "null") else arguments


def portable_id(seed: str) -> str:
    """Nine letters and digits, the only form of call id that every provider accepts."""
    return hashlib.sha256(seed.encode()).hexdigest()[:9]


def repair(reply: Reply, used_ids: Container[str]) -> None:
    """Gives each call a unique id, a legal name and a JSON object, and marks those not to run."""
    ids: set[str] = set()
    seen: set[tuple[str, str, str]] = set()
    for position, call in enumerate(reply.calls):
        is_copy = bool(call.id) and (call.id, call.name, call.arguments) in seen
        seen.add((call.id, call.name, call.arguments))
        # Providers reuse call ids, so one is never used as the request id.
        call.request_id = uuid.uuid4().hex
        call.provider_id = call.id[:_MAX_ID_LENGTH]
        while not 0 < len(call.id) <= _MAX_ID_LENGTH or call.id in used_ids or call.id in ids:
            call.id = portable_id(uuid.uuid4().hex)
        ids.add(call.id)

        written, call.name = call.name, re.sub(r"[^A-Za-z0-9_-]", "_", call.name)[:64] or "_"
        call.arguments = _unwrapped(call.arguments)
        if malformed := _why_not_an_object(call.arguments):
            # Servers parse the history's arguments, and would refuse every later request.
            call.arguments = "{}"

        if reply.finish is not Finish.DONE:
            call.problem = _CUT_OFF
        elif written != call.name:
            call.problem = f"No tool is named {written[:100]!r}. Use a tool's exact name."
        elif malformed:
            call.problem = (
                f"The arguments were not one whole JSON object ({malformed}), so the call did "
                "not run. Send it again."
            )
        elif is_copy:
            call.problem = (
                "This call has the same id and arguments as an earlier one in your reply, so only "
                "that one ran. Send it again if it must run twice."
            )
        elif position >= MAX_CALLS_PER_TURN:
            call.problem = f"At most {MAX_CALLS_PER_TURN} calls run in one turn. Send it again."
