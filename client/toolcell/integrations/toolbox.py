"""A caller's tools as a model needs them: their definitions, and a way to run the model's calls."""

import hashlib
import json
import uuid
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypedDict

from typing_extensions import Unpack

from toolcell.client import Client
from toolcell.errors import ConfigError
from toolcell.integrations._job import Job, require_blocking
from toolcell.reports import report
from toolcell.requests import Arguments, CallOptions
from toolcell.results import Call, Dialect, Outcome

# Some providers put kilobytes of signed reasoning in a call's id, and the runtime would refuse it.
_MAX_ID_BYTES = 256

Api = Literal["openai", "openai-chat", "anthropic"]
_DIALECTS = {
    "openai": Dialect.OPENAI,
    "openai-chat": Dialect.OPENAI,
    "anthropic": Dialect.ANTHROPIC,
}


class ToolboxOptions(TypedDict, total=False):
    """What Toolbox and every adapter take. All but `only` are as for `Client.call`."""

    only: Collection[str] | None
    """The names of the tools to offer. Default: all that the caller may call."""
    timeout: float | None
    output_bytes: int | None
    workspace: str | None
    conversation_id: str | None


@dataclass(frozen=True)
class Reply:
    """The answer to one of a model's calls."""

    text: str
    """JSON for the model: the result, or what went wrong."""
    outcome: Outcome
    call: Call | None
    """None if the model named a tool that it was not offered, in which case nothing was sent."""

    @property
    def failed(self) -> bool:
        return self.outcome is not Outcome.OK

    @property
    def pending(self) -> bool:
        return self.outcome is Outcome.PENDING_APPROVAL

    @property
    def metadata(self) -> dict[str, Any]:
        """Identifies the call to the application, in values that any framework can store."""
        names = ("call_id", "tool", "trace_id", "error")
        found = {name: getattr(self.call, name) for name in names} if self.call else {}
        return {"outcome": self.outcome.value, **found}


class Toolbox:
    """The tools that a client may call, listed once, for OpenAI's or Anthropic's API.

    `api` is "openai" (Responses), "openai-chat" or "anthropic". Threads and event loops can share
    a toolbox. A tool's failure is a Reply; only a refused or failed RPC raises RpcError.
    """

    def __init__(
        self, client: Client, api: Api = "openai", **options: Unpack[ToolboxOptions]
    ) -> None:
        require_blocking(client)
        if api not in _DIALECTS:
            raise ValueError(f"The api {api!r} is not one of: {', '.join(_DIALECTS)}.")
        if unknown := options.keys() - ToolboxOptions.__annotations__.keys():
            raise TypeError(f"Unexpected argument {min(unknown)!r}.")
        only = options.pop("only", None)
        if isinstance(only, str):
            raise TypeError(f"`only` takes a list of names, such as [{only!r}].")
        self.client, self.dialect, self._api = client, _DIALECTS[api], api
        self._options: dict[str, Any] = {**options, "dialect": self.dialect}
        self.tools = {tool.name: tool for tool in client.list_tools(self.dialect)}
        if only is not None:
            if missing := set(only) - self.tools.keys():
                raise ConfigError(f"No tool named {min(missing)!r} is served to this caller.")
            self.tools = {name: self.tools[name] for name in only}

    @property
    def definitions(self) -> list[dict[str, Any]]:
        """The value for the API's `tools` parameter."""
        definitions = [tool.definition(self.dialect) for tool in self.tools.values()]
        if self._api == "openai":
            return [{"type": "function", **each["function"]} for each in definitions]
        return definitions

    def run(
        self, name: str, arguments: Arguments, *, wait: bool = True, **options: Unpack[CallOptions]
    ) -> Reply:
        """Runs a model's call at most once. Unless `wait` is false, it waits through approval.

        An option that the toolbox was made with takes precedence over the same one given here.
        """
        if name not in self.tools:
            return self._not_offered(name)
        return self._reply(self._job(name, arguments, wait, options).run())

    async def arun(
        self, name: str, arguments: Arguments, *, wait: bool = True, **options: Unpack[CallOptions]
    ) -> Reply:
        """`run`, for async code. Cancelling it cancels the call."""
        if name not in self.tools:
            return self._not_offered(name)
        return self._reply(await self._job(name, arguments, wait, options).arun())

    async def outcome_of(self, call_id: str) -> Reply:
        """Waits until a pending call has ended. Cancelling this cancels the call."""
        fetch = partial(self.client.get_call, call_id)
        return self._reply(await Job(self.client, fetch, wait=True, call_id=call_id).arun())

    def _job(self, name: str, arguments: Arguments, wait: bool, given: CallOptions) -> Job:
        options = {**given, **{k: v for k, v in self._options.items() if v is not None}}
        options["request_id"] = request_id = given.get("request_id") or uuid.uuid4().hex
        for key in ("model_call_id", "conversation_id"):
            options[key] = (options.get(key) or "").encode()[:_MAX_ID_BYTES].decode(errors="ignore")
        send = partial(self.client.call, name, arguments, **options)
        return Job(self.client, send, wait=wait, request_id=request_id)

    def _reply(self, call: Call) -> Reply:
        return Reply(report(call, self.tools.get(call.tool)), call.outcome, call)

    def _not_offered(self, name: str) -> Reply:
        # The runtime may well serve it to this caller, so the refusal cannot be left to it.
        error = {"error": Outcome.UNKNOWN_TOOL, "message": f"There is no tool named {name!r}."}
        return Reply(json.dumps(error), Outcome.UNKNOWN_TOOL, None)


def request_id_from(*parts: object) -> str:
    """The same request id for the same parts, so that a replayed step finds its first call."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()
