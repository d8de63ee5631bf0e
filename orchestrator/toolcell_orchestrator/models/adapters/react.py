"""The ReAct format (Thought, Action, Observation), for models that cannot call tools natively."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress

from msgspec import Raw
from msgspec.structs import replace

from toolcell_orchestrator.core.messages import (
    Finish,
    Json,
    Reply,
    ToolCall,
    ToolResult,
    ToolSpec,
    to_json,
)
from toolcell_orchestrator.models.adapters.base import ApiAdapter, StreamAssembler, StreamObserver

_FORMAT = """\
To use a tool, write these three lines and stop:

Thought: what you need to do next
Action: the tool's name
Action Input: its arguments, as one JSON object

You will then be sent "Observation:" and the result. Never write an observation yourself.
When you can answer, write:

Thought: why you can answer now
Final Answer: the answer"""


def _label(words: str) -> re.Pattern[str]:
    """A label at the start of a line, which models like to put in bold."""
    return re.compile(rf"^[ \t*#]{{0,8}}(?:{words})\*{{0,2}} ?:[ \t*]*", re.I | re.M)


_THOUGHT = _label("Thought")
_ACTION = _label("Action")
_INPUT = _label("Action[ _]Input")
_OBSERVATION = _label("Observation")
_ANSWER = _label("Final[ _]Answer")


class ReAct(ApiAdapter):
    """Wraps another adapter: tools go in the system prompt, and calls are parsed from text."""

    def __init__(self, inner: ApiAdapter) -> None:
        super().__init__(inner.settings)
        self._inner = inner
        self.path, self.dialect = inner.path, inner.dialect

    def base_request(self, instructions: str, tools: Sequence[ToolSpec]) -> Json:
        if not tools:
            return self._inner.base_request(instructions, ())
        listing = "\n".join(
            f"{tool.name}: {tool.description}\n  Arguments: {to_json(tool.schema)}"
            for tool in tools
        )
        prompt = f"{instructions}\n\nYour tools:\n{listing}\n\n{_FORMAT}".lstrip()
        return self._inner.base_request(prompt, ()) | self._inner.stop_at("\nObservation:")

    def request(self, base: Json, items: list[Raw], tool_choice: str) -> Json:
        return self._inner.request(base, items, "auto")

    def encode_reply(self, reply: Reply, *, same_prefix: bool) -> list[Json]:
        lines = [f"{'Thought' if reply.calls else 'Final Answer'}: {reply.text}".rstrip()]
        lines += (f"Action: {call.name}\nAction Input: {call.arguments}" for call in reply.calls)
        return self._inner.encode_reply(Reply("\n".join(lines)), same_prefix=same_prefix)

    def encode_results(self, results: Sequence[ToolResult]) -> list[Json]:
        return self._inner.encode_user("\n".join(f"Observation: {r.text}" for r in results))

    def stream_assembler(self, observer: StreamObserver) -> StreamAssembler:
        # Nothing is streamed: the answer cannot be told from the labels until the reply ends.
        return self._inner.stream_assembler(StreamObserver())

    def parse(self, body: Json) -> Reply:
        reply = self._inner.parse(body)
        if reply.finish is Finish.REFUSED:
            return reply
        text, calls = read_step(reply.text)
        return replace(reply, text=text, calls=calls, native=[])


def read_step(written: str) -> tuple[str, list[ToolCall]]:
    """The thought and first action, or the answer. Text after an action is made up, and dropped."""
    action, answer = _ACTION.search(written), _ANSWER.search(written)
    if answer and not (action and action.start() < answer.start()):
        return written[answer.end() :].strip(), []
    if not action:
        return _THOUGHT.sub("", written, count=1).strip(), []

    thought = _THOUGHT.sub("", written[: action.start()], count=1).strip()
    name, _, rest = _OBSERVATION.split(written[action.end() :])[0].partition("\n")
    name = name.strip(" \t\r`*\"'")
    if answer and name.lower() in ("", "none", "n/a"):
        return written[answer.end() :].strip(), []
    given = _INPUT.search(rest)
    arguments = re.sub(r"^`+(json)?\s*", "", rest[given.end() :].strip()) if given else ""
    # What is not an object stays as it is, and is reported to the model like any malformed call.
    with suppress(ValueError, RecursionError):
        value, end = json.JSONDecoder().raw_decode(arguments)
        arguments = arguments[:end] if isinstance(value, dict | str | None) else arguments
    return thought, [ToolCall("", name, arguments)]
