"""The ways in which providers' rules for a request differ from their API's, and what to do.

A gateway hides which provider is behind it, so no quirk depends on a host name alone. A quirk's
workaround is used from the start where the settings show that it is needed, and otherwise once the
server has refused a request in the words that the quirk lists.

Differences between providers' replies need no entry: the adapters accept them from any server.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import msgspec

from toolcell import ConfigError
from toolcell_orchestrator.core.messages import Json
from toolcell_orchestrator.core.settings import APIS, ModelSettings
from toolcell_orchestrator.models.destination import is_official


@dataclass(frozen=True)
class Quirk:
    """One rule that some providers have, and how to change a request so that it keeps the rule."""

    rule: str
    sources: tuple[str, ...]
    apis: tuple[str, ...] = ("openai-chat",)
    expected: Callable[[ModelSettings], object] = lambda settings: False
    """Whether the settings show that the server has this rule."""
    refusal: str = ""
    """A regular expression for the error with which a server enforces the rule."""
    fix_request: Callable[[Json], Json] = lambda request: request
    """Changes a request's own fields. Its messages are already encoded."""
    fix_message: Callable[[Json, Json], list[Json]] = lambda message, previous: [message]
    """Gives the messages to send in place of one."""
    omitted: frozenset[str] = frozenset()
    """The optional fields to leave out."""
    omits_named_fields: bool = False
    """Whether to leave out the optional fields that the refusal names."""
    changes_tools: bool = False
    """If so, it is kept for one conversation only: signed thinking in others covers their tools."""


def _rename_output_limit(request: Json) -> Json:
    return {"max_completion_tokens" if k == "max_tokens" else k: v for k, v in request.items()}


def _is_gpt_5_4_or_later(settings: ModelSettings) -> bool:
    version = re.match(r"gpt-(\d)(?:\.(\d+))?(?!\d)", settings.model_name)
    return version is not None and (int(version[1]), int(version[2] or 0)) >= (5, 4)


def _turn_off_reasoning(request: Json) -> Json:
    if "tools" not in request:
        return request
    if request.get("reasoning_effort", "none") != "none":
        name = request["model"]
        raise ConfigError(
            f"{name} cannot both reason and call tools over Chat Completions. "
            f"Use openai:{name} (on Azure, azure:{name}), or remove reasoning_effort."
        )
    return {**request, "reasoning_effort": "none"}


def _add_thought_signature(message: Json, previous: Json) -> list[Json]:
    calls = message.get("tool_calls")
    # Gemini signs only the first of its own parallel calls.
    if not calls or any("extra_content" in call for call in calls):
        return [message]
    signature = {"google": {"thought_signature": "skip_thought_signature_validator"}}
    return [{**message, "tool_calls": [{**call, "extra_content": signature} for call in calls]}]


def _add_reasoning_content(message: Json, previous: Json) -> list[Json]:
    if message["role"] != "assistant" or message.get("reasoning_content"):
        return [message]
    return [{**message, "reasoning_content": " "}]


def _separate_user_from_tool(message: Json, previous: Json) -> list[Json]:
    if (previous.get("role"), message["role"]) != ("tool", "user"):
        return [message]
    return [{"role": "assistant", "content": "I have the results."}, message]


def _move_cache_breakpoint(request: Json) -> Json:
    if "cache_control" not in request:
        return request
    request = dict(request)
    *earlier, encoded = request["messages"]
    last = msgspec.json.decode(encoded)
    if isinstance(last["content"], str):
        last["content"] = [{"type": "text", "text": last["content"]}]
    last["content"][-1]["cache_control"] = request.pop("cache_control")
    return {**request, "messages": [*earlier, last]}


def _pause_thinking(request: Json) -> Json:
    """Turns thinking off until the user's next message, if this turn began without any."""
    opening = "thinking"
    for encoded in reversed(request["messages"]):
        message = msgspec.json.decode(encoded) if isinstance(encoded, msgspec.Raw) else encoded
        content = message["content"]
        kind = "text" if isinstance(content, str) else content[0]["type"]
        if message["role"] == "assistant":
            opening = kind
        elif kind != "tool_result":
            break
    return request if opening.endswith("thinking") else _without(request, {"thinking"})


def _turn_off_strict_mode(request: Json) -> Json:
    def lenient(tool: Json) -> Json:
        if "function" in tool:
            return {**tool, "function": _without(tool["function"], {"strict"})}
        # The Responses API takes a missing `strict` to mean true.
        return {**tool, "strict": False} if "input" in request else _without(tool, {"strict"})

    return (
        {**request, "tools": [*map(lenient, request["tools"])]} if "tools" in request else request
    )


_UNKNOWN_FIELD = (
    r"unsupported|not (supported|permitted|allowed)|unknown|unrecogni[sz]ed|unexpected"
    r"|extra_forbidden|additional propert|(does not|doesn't) support"
)

QUIRKS = (
    Quirk(
        "OpenAI's and Azure's newer models refuse max_tokens. Most other servers know only that.",
        ("https://github.com/anomalyco/opencode/issues/37964",),
        expected=is_official,
        refusal=r"max_completion_tokens",
        fix_request=_rename_output_limit,
    ),
    Quirk(
        "From GPT-5.4, Chat Completions takes tools only with reasoning turned off.",
        ("https://github.com/openai/openai-openapi/issues/541",),
        expected=_is_gpt_5_4_or_later,
        refusal=r"tools with reasoning_effort",
        fix_request=_turn_off_reasoning,
    ),
    Quirk(
        "Gemini 3 wants a signature on other models' calls too, and accepts a placeholder.",
        ("https://github.com/jeremychone/rust-genai/pull/115",),
        expected=lambda settings: re.search(r"gemini-[3-9]", settings.model_name, re.I),
        refusal=r"thought.?signature",
        fix_message=_add_thought_signature,
    ),
    Quirk(
        "DeepSeek and Kimi want reasoning_content on other models' turns too, and accept a space.",
        (
            "https://github.com/Wei-Shaw/sub2api/pull/7313",
            "https://github.com/bestruirui/octopus/pull/251",
        ),
        expected=lambda settings: re.match(r"deepseek-(reasoner|v[4-9])", settings.model_name),
        refusal=r"reasoning_content.{0,80}(missing|passed back|required)"
        r"|(missing|requires?).{0,40}reasoning_content",
        fix_message=_add_reasoning_content,
    ),
    Quirk(
        "Mistral refuses a user's message, such as one with a tool's images, after a tool's.",
        ("https://github.com/avante-corp/avante.nvim/pull/2695",),
        refusal=r"role \W*user\W* after role \W*tool",
        fix_message=_separate_user_from_tool,
    ),
    Quirk(
        "Groq's gpt-oss models stream a channel field, which Groq refuses in a request.",
        ("https://github.com/SimonSchubert/Kai/issues/265",),
        expected=lambda settings: True,
        omitted=frozenset({"channel"}),
    ),
    Quirk(
        "Groq, Cerebras, Mistral and older Azure versions refuse any field that they do not know.",
        (
            "https://github.com/Kilo-Org/kilocode/issues/10375",
            "https://github.com/BerriAI/litellm/issues/11696",
            "https://github.com/songquanpeng/one-api/issues/1423",
        ),
        refusal=_UNKNOWN_FIELD,
        omits_named_fields=True,
    ),
    Quirk(
        "Bedrock and Vertex take cache_control on a content block, but not on the request.",
        ("https://github.com/UKGovernmentBEIS/inspect_ai/pull/3851",),
        apis=("anthropic",),
        expected=lambda settings: settings.cloud,
        refusal=r"cache_control",
        fix_request=_move_cache_breakpoint,
    ),
    Quirk(
        "With thinking on, some Claude models refuse to continue a turn that began without it.",
        ("https://github.com/obot-platform/obot/issues/1999",),
        apis=("anthropic",),
        refusal=r"must start with a thinking block|expected .?thinking.? or",
        fix_request=_pause_thinking,
    ),
    Quirk(
        "Anthropic limits the complexity of strict tools, and some servers have no strict mode.",
        (
            "https://github.com/anthropics/anthropic-sdk-python/issues/1185",
            "https://github.com/CherryHQ/cherry-studio/pull/18179",
            "https://github.com/lobehub/lobehub/issues/19876",
        ),
        apis=APIS,
        refusal=r"schemas? (is |are )?too complex|grammar.{0,30}(too large|timed out)|\bstrict\b"
        r"|too many (optional parameters|parameters with union)",
        fix_request=_turn_off_strict_mode,
        changes_tools=True,
    ),
)

# A request can do without these fields, and a message or a call cannot do without those.
_OPTIONAL_IN_REQUEST = frozenset({"stream_options", "parallel_tool_calls"})
_NEEDED_IN_MESSAGE = frozenset(
    {"role", "content", "tool_calls", "tool_call_id", "id", "type", "function"}
)


def expected_quirks(settings: ModelSettings) -> tuple[Quirk, ...]:
    return tuple(q for q in QUIRKS if settings.api in q.apis and q.expected(settings))


def quirks_named_by(refusal: str, api: str) -> Iterator[Quirk]:
    """The quirks that could explain a server's refusal."""
    for quirk in QUIRKS:
        if api in quirk.apis and quirk.refusal and re.search(quirk.refusal, refusal, re.I):
            words = frozenset(re.findall(r"\w+", refusal))
            yield replace(quirk, omitted=words) if quirk.omits_named_fields else quirk


def fixed_request(request: Json, quirks: Sequence[Quirk]) -> Json:
    for quirk in quirks:
        request = _without(quirk.fix_request(request), quirk.omitted & _OPTIONAL_IN_REQUEST)
    return request


def fixed_messages(message: Json, previous: Json, quirks: Sequence[Quirk]) -> list[Json]:
    """The messages to send in place of `message`, which follows `previous` in the history."""
    messages = [message]
    for quirk in quirks:
        messages = [fixed for each in messages for fixed in quirk.fix_message(each, previous)]
        if omitted := quirk.omitted - _NEEDED_IN_MESSAGE:
            messages = [_without(each, omitted) for each in messages]
            for each in messages:
                if "tool_calls" in each:
                    each["tool_calls"] = [_without(call, omitted) for call in each["tool_calls"]]
    return messages


def _without(fields: Json, names: set[str] | frozenset[str]) -> Json:
    return {name: value for name, value in fields.items() if name not in names}
