"""Where each RPC of ToolRuntime is served. A new RPC needs one line in `ROUTES`."""

import enum
import re
from dataclasses import dataclass
from functools import cached_property
from http import HTTPStatus
from urllib.parse import unquote

import msgspec
from google.protobuf.descriptor import Descriptor, FieldDescriptor, MethodDescriptor

from toolcell_runtime.core.errors import malformed
from toolcell_runtime.server.http import mapping
from toolcell_runtime.server.http.problems import HttpError
from toolcell_runtime.server.tool_runtime import ToolRuntime

JSON = "application/json"
EVENTS = "text/event-stream"
MULTIPART = "multipart/form-data"

HEALTH_PATH = "/healthz"
OPENAPI_PATH = "/v1/openapi.json"


class Body(enum.Enum):
    """What the body of a request holds."""

    NOTHING = enum.auto()
    FIELDS = enum.auto()
    """The request message, as JSON."""
    ARGUMENTS = enum.auto()
    """A tool's arguments as JSON. If the RPC takes files, it may be a form with both."""


@dataclass(frozen=True)
class Route:
    """One RPC at one method and path.

    Each `{name}` in the path is a field of the request. Its other fields are in the body if that
    is `Body.FIELDS`, and otherwise in the query.
    """

    rpc: str
    verb: str
    path: str
    body: Body = Body.NOTHING
    reply: str = ""
    """The field of the response that is the answer. By default the whole response is."""
    produces: str = JSON
    """Of two routes with the same verb and path, the Accept header picks one by this."""

    @cached_property
    def method(self) -> MethodDescriptor:
        method: MethodDescriptor = ToolRuntime.descriptor.methods_by_name[self.rpc]
        return method

    @cached_property
    def request_type(self) -> Descriptor:
        """For a stream of requests, the message that opens it, which is its first field."""
        sent = self.method.input_type
        return (self.method.client_streaming and sent.fields[0].message_type) or sent

    @cached_property
    def answer_type(self) -> Descriptor:
        whole = self.method.output_type
        return (whole.fields_by_name[self.reply].message_type if self.reply else None) or whole

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        return re.compile(re.sub(r"\{(\w+)}", r"(?P<\1>[^/]+)", self.path))

    @cached_property
    def takes_form(self) -> bool:
        return self.body is Body.ARGUMENTS and "files" in self.request_type.fields_by_name

    @cached_property
    def body_type(self) -> type[msgspec.Struct]:
        return mapping.request_type(self.request_type, tuple(self.pattern.groupindex))

    @cached_property
    def query_fields(self) -> dict[str, FieldDescriptor]:
        return {
            field.name: field
            for field in self.request_type.fields
            if self.body is not Body.FIELDS
            and field.name not in (*self.pattern.groupindex, "arguments_json")
            and not (field.message_type or field.is_repeated)
        }


ROUTES = (
    Route("ListTools", "GET", "/v1/tools"),
    Route("Execute", "POST", "/v1/tools/{tool}", Body.ARGUMENTS, reply="call"),
    Route("ExecuteStream", "POST", "/v1/tools/{tool}", Body.ARGUMENTS, produces=EVENTS),
    Route("NeedsApproval", "POST", "/v1/tools/{tool}/needs-approval", Body.ARGUMENTS),
    Route("WarmTool", "POST", "/v1/tools/{tool}/warm"),
    Route("ExportContract", "GET", "/v1/tools/{tool}/contract"),
    Route("Execute", "POST", "/v1/calls", Body.FIELDS, reply="call"),
    Route("ExecuteStream", "POST", "/v1/calls", Body.FIELDS, produces=EVENTS),
    Route("GetCall", "GET", "/v1/calls/{call_id}", reply="call"),
    Route("WaitCall", "GET", "/v1/calls/{call_id}/wait", reply="call"),
    Route("CancelCall", "POST", "/v1/calls/{call_id}/cancel", reply="call"),
    Route("CancelCall", "POST", "/v1/requests/{request_id}/cancel", reply="call"),
    Route("ListWorkspaces", "GET", "/v1/workspaces"),
    Route("OpenWorkspace", "POST", "/v1/workspaces", Body.FIELDS),
    Route("CloseWorkspace", "DELETE", "/v1/workspaces/{workspace_id}"),
    Route("CreateSnapshot", "POST", "/v1/workspaces/{workspace_id}/snapshots", reply="snapshot"),
    Route("ListSnapshots", "GET", "/v1/snapshots"),
    Route("DeleteSnapshot", "DELETE", "/v1/snapshots/{snapshot_id}"),
)


def find_route(verb: str, raw_path: str, accept: str) -> tuple[Route, dict[str, str]]:
    """The route that serves a request, and the fields that its path gives."""
    here = [(route, found) for route in ROUTES if (found := route.pattern.fullmatch(raw_path))]
    if not here:
        message = f"Nothing is served at this path. {OPENAPI_PATH} lists the paths."
        raise HttpError(HTTPStatus.NOT_FOUND, message)
    require_verb(verb, *(route.verb for route, _ in here))
    here = [(route, found) for route, found in here if route.verb == verb]
    route, found = max(here, key=lambda each: _quality(each[0].produces, accept))
    return route, {name: percent_decoded(text) for name, text in found.groupdict().items()}


def require_verb(verb: str, *allowed: str) -> None:
    if verb not in allowed:
        listed = ", ".join(dict.fromkeys(allowed))
        raise HttpError(HTTPStatus.METHOD_NOT_ALLOWED, f"This path takes {listed}.", Allow=listed)


def percent_decoded(text: str) -> str:
    try:
        return unquote(text.encode("ascii"), errors="strict")
    except UnicodeError:
        raise malformed("The path and query must be percent-encoded UTF-8.") from None


def _quality(media_type: str, accept: str) -> float:
    """The weight that an Accept header gives to a media type by name."""
    pattern = rf"{re.escape(media_type)}(?:[^,]*;\s*q=([01](?:\.\d*)?))?"
    found = re.search(pattern, accept, re.IGNORECASE)
    return float(found[1] or 1) if found else 0
