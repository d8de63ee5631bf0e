"""Lets a model that has many tools find the few that it needs, with the tool `search_tools`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import zip_longest
from typing import Annotated

import msgspec

from toolcell import Tool
from toolcell.search import ToolIndex, searchable_text
from toolcell_orchestrator.context.conversation import Conversation
from toolcell_orchestrator.core.messages import Json, Reply

NAME = "search_tools"
SCHEMA: Json = {
    "type": "object",
    "properties": {
        "query": {
            "type": "string",
            "description": "A few words on one thing to do, or tools' names, or a category.",
        }
    },
    "required": ["query"],
    "additionalProperties": False,
}
NOTHING_FOUND = "No tool matches. Try other words, a tool's name or a category."
_MATCHES = 5
_OVERVIEW_CHARS = 2400


class _Arguments(msgspec.Struct):
    query: Annotated[str, msgspec.Meta(pattern=r"\S")]


def query_of(arguments: str) -> str:
    """Raises ValueError for bad arguments."""
    return msgspec.json.decode(arguments, type=_Arguments).query


class ToolSearch:
    """Finds at most `max_tools` of some tools: by their names, their category or a description."""

    def __init__(self, tools: Mapping[str, Tool], max_tools: int) -> None:
        self._tools, self._max_tools = tools, max_tools
        self._categories: dict[str, list[str]] = defaultdict(list)
        for name, tool in tools.items():
            self._categories[(tool.category or "other").casefold()].append(name)

    @cached_property
    def _index(self) -> ToolIndex:
        return ToolIndex(
            {
                name: searchable_text(f"{tool.category} {tool.description}", tool.input_schema)
                for name, tool in self._tools.items()
            }
        )

    @cached_property
    def overview(self) -> str:
        """The categories, with as many of their tools' names as fit in a fixed size."""
        lines = {name: f"- {name}: {len(tools)} tools" for name, tools in self._categories.items()}
        room = _OVERVIEW_CHARS - sum(len(line) + 1 for line in lines.values())
        by_size = sorted(self._categories, key=lambda name: (len(self._categories[name]), name))
        for name in by_size:
            if room < 0:  # Even the categories do not fit, so the smallest are left out.
                room += len(lines.pop(name)) + 1
                continue
            full = f"- {name}: {', '.join(self._categories[name])}"
            if (extra := len(full) - len(lines[name])) <= room:
                lines[name], room = full, room - extra
        more = len(self._categories) - len(lines)
        ending = [f"- and {more} more categories"] if more else []
        heading = f"There are {len(self._tools)} tools, in these categories:"
        return "\n".join([heading, *sorted(lines.values()), *ending])

    def find(self, query: str) -> list[str]:
        words = query.replace(",", " ").split()
        names = words if all(word in self._tools for word in words) else []
        if category := self._categories.get(query.strip().casefold()):
            names += category
        names = names or self._index.search(query, _MATCHES)
        return list(dict.fromkeys(names))[: self._max_tools]

    def recently_found(self, conversation: Conversation, search_tool: str) -> set[str]:
        """What the latest searches found. They are run again, so nothing needs to be stored."""
        found: set[str] = set()
        for queries in _queries_by_turn(conversation, search_tool):
            # One turn's searches share the room: each one's best match, then each one's second...
            for matches in zip_longest(*map(self.find, queries)):
                for name in filter(None, matches):
                    found.add(name)
                    if len(found) == self._max_tools:
                        return found
        return found


def _queries_by_turn(conversation: Conversation, search_tool: str) -> Iterator[list[str]]:
    """The latest turn's come first."""
    for message in reversed(conversation.messages):
        if isinstance(message, Reply):
            queries = []
            for call in message.calls:
                if call.name == search_tool and not call.problem:
                    with suppress(ValueError):
                        queries.append(query_of(call.arguments))
            yield queries
    yield conversation.categories[::-1]
