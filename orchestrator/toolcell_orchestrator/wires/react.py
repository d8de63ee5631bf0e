"""Thought / Action / Observation in plain text, over any wire, for models without tool calls."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress

from msgspec import Raw
from msgspec.structs import replace

from toolcell_orchestrator.messages import (
    Finish,
    Json,
    Reply,
    ToolCall,
    ToolResult,
    ToolSpec,
    to_json,
)
from toolcell_orchestrator.wires.base import Assembler, Listener, Wire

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


class ReAct(Wire):
    def __init__(self, inner: Wire) -> None:
        super().__init__(inner.settings)
        self._inner = inner
        self.path, self.dialect = inner.path, inner.dialect

    def head(self, instructions: str, tools: Sequence[ToolSpec]) -> Json:
        if not tools:
            return self._inner.head(instructions, ())
        listing = "\n".join(
            f"{tool.name}: {tool.description}\n  Arguments: {to_json(tool.schema)}"
            for tool in tools
        )
        prompt = f"{instructions}\n\nYour tools:\n{listing}\n\n{_FORMAT}".lstrip()
        return self._inner.head(prompt, ()) | self._inner.stop_at("\nObservation:")

    def request(self, head: Json, items: list[Raw], tool_choice: str) -> Json:
        return self._inner.request(head, items, "auto")

    def reply(self, reply: Reply, *, same_prefix: bool) -> list[Json]:
        lines = [f"{'Thought' if reply.calls else 'Final Answer'}: {reply.text}".rstrip()]
        lines += (f"Action: {call.name}\nAction Input: {call.arguments}" for call in reply.calls)
        return self._inner.reply(Reply("\n".join(lines)), same_prefix=same_prefix)

    def results(self, results: Sequence[ToolResult]) -> list[Json]:
        return self._inner.user("\n".join(f"Observation: {result.text}" for result in results))

    def assembler(self, listener: Listener) -> Assembler:
        # Until the reply is whole, there is no telling an answer from the format around it.
        return self._inner.assembler(Listener())

    def parse(self, body: Json) -> Reply:
        reply = self._inner.parse(body)
        if reply.finish is Finish.REFUSED:
            return reply
        text, calls = read_step(reply.text)
        return replace(reply, text=text, calls=calls, native=[])


def read_step(written: str) -> tuple[str, list[ToolCall]]:
    """The thought and the first action, or else the answer. What follows an action is invented."""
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
