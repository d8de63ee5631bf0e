"""A conversation: an append-only log of entries, and the state that results from applying them.

A stored entry is one byte of format version, then JSON. Nothing is ever edited: a summary starts a
new segment, and the entries before it stay.
"""

import uuid
from functools import partial
from typing import Self

import grpc
import msgspec

from toolcell import AsyncClient, RpcError
from toolcell.paging import async_pages
from toolcell.v1 import conversations_pb2 as api
from toolcell.v1.conversations_pb2_grpc import ConversationsStub
from toolcell_orchestrator.core.errors import ConversationError
from toolcell_orchestrator.core.messages import (
    ImageId,
    Message,
    Reply,
    Results,
    ToolCall,
    ToolResult,
    UserMessage,
)
from toolcell_orchestrator.models.transcript import Transcript

_FORMAT = b"\x01"
_MAX_ID_BYTES = 256
_RPC_SECONDS = 60
_BATCH_ENTRIES = 1000
_BATCH_BYTES = 16 << 20


class Fact(msgspec.Struct, tag="fact"):
    """Sets a fact that survives summaries. An empty value removes it."""

    key: str
    value: str


class Segment(msgspec.Struct, tag="segment"):
    """From here the model sees `preface` in place of all but the last `kept` messages."""

    preface: str
    kept: int


class Workspace(msgspec.Struct, tag="workspace", omit_defaults=True):
    """Sets one of the conversation's workspaces. An empty id means that it has ended."""

    id: str
    key: str = ""
    """An imported server's `workspace_key`. Empty for the workspace of code and files."""
    tool: str = ""
    """The tool that it was opened for. Release 0.1.0 did not store this."""


class Category(msgspec.Struct, tag="category"):
    """A category of tools that the model opened. Only release 0.1.0 wrote these."""

    name: str


class MultiTurn(msgspec.Struct, tag="lasting"):
    """Marks a conversation that goes on after the answer, unlike that of a single question."""


Entry = UserMessage | Reply | ToolResult | Fact | Segment | Workspace | Category | MultiTurn
_ENTRY = msgspec.json.Decoder(Entry)


class Conversation:
    """A history with its facts and workspace, used by one run at a time.

    `Conversation()` lives in memory. `Conversation.load` gives one that the runtime stores.
    """

    def __init__(self) -> None:
        self.id = uuid.uuid4().hex
        self.stored = False
        self.multi_turn = False
        self.messages: list[Message] = []
        self.facts: dict[str, str] = {}
        self.segment = 0
        self.prompt = ""
        self.workspace_ids: dict[str, str] = {}
        self.workspace_tool = ""
        self.file_names: list[str] = []
        """The files and folders that the user has put in the workspace."""
        self.categories: list[str] = []
        self.used_ids: set[str] = set()
        self.truncated: dict[str, ToolResult] = {}
        self._calls: list[ToolCall] = []
        self._results: dict[str, ToolResult] = {}
        self._length = 0
        self._unsaved: list[Entry] = []
        self._batch: list[bytes] = []
        # These are not stored. They cache what earlier runs encoded, or learned from errors.
        self.transcript: Transcript | None = None
        self.transcript_key: object = None
        self.windows: dict[str, int] = {}
        self.withheld_images: dict[str, frozenset[ImageId]] = {}
        self.running = False

    @classmethod
    async def load(cls, client: AsyncClient, conversation_id: str) -> Self:
        """The caller's stored conversation of that id, or an empty one if there is none."""
        if not (
            conversation_id.isprintable() and 0 < len(conversation_id.encode()) <= _MAX_ID_BYTES
        ):
            raise ConversationError(f"A conversation's id is 1 to {_MAX_ID_BYTES} bytes of text.")
        conversation = cls()
        conversation.id, conversation.stored = conversation_id, True
        read = partial(client.service(ConversationsStub).ReadConversation, timeout=_RPC_SECONDS)
        request = api.ReadConversationRequest(conversation_id=conversation_id)
        try:
            async for page in async_pages(read, request):
                for data in page.entries:
                    conversation._apply(conversation._decode(data))
                conversation._length += len(page.entries)
        except RpcError as error:
            if error.code is not grpc.StatusCode.NOT_FOUND or request.page_token:
                raise
        return conversation

    def _decode(self, data: bytes) -> Entry:
        try:
            if data[:1] != _FORMAT:
                raise msgspec.DecodeError("its format is unknown")
            entry: Entry = _ENTRY.decode(data[1:])
        except msgspec.DecodeError as error:
            raise ConversationError(
                f"Conversation {self.id!r} was written by a newer Toolcell or by another program "
                f"({error})."
            ) from None
        return entry

    @property
    def workspace_id(self) -> str:
        """The id of the workspace of code and files, if it is open."""
        return self.workspace_ids.get("", "")

    @property
    def open_calls(self) -> list[ToolCall]:
        """The calls that have no result yet. No message can follow until they all have."""
        return [call for call in self._calls if call.id not in self._results]

    def add(self, entry: Entry) -> None:
        self._apply(entry)
        self._unsaved.append(entry)

    def _apply(self, entry: Entry) -> None:
        match entry:
            case UserMessage():
                self.messages.append(entry)
                self.prompt = self.prompt if entry.note else entry.text
                self.file_names = list(dict.fromkeys([*self.file_names, *entry.files]))
            case Reply():
                self.messages.append(entry)
                self._calls, self._results = entry.calls, {}
                self.used_ids.update(call.id for call in entry.calls)
            case ToolResult():
                self._results[entry.id] = entry
                if entry.truncated:
                    self.truncated[entry.id] = entry
                if len(self._results) == len(self._calls):
                    self.messages.append(Results([self._results[c.id] for c in self._calls]))
            case Fact(key, ""):
                self.facts.pop(key, None)
            case Fact(key, value):
                self.facts[key] = value
            case Segment(preface, kept):
                recent = self.messages[len(self.messages) - kept :]
                self.messages = [UserMessage(preface, note=True), *recent]
                self.segment += 1
            case Workspace():
                self._set_workspace(entry)
            case MultiTurn():
                self.multi_turn = True
            case Category(name):
                self.categories = [*(c for c in self.categories if c != name), name]

    def _set_workspace(self, entry: Workspace) -> None:
        self.workspace_ids.pop(entry.key, None)
        if entry.id:
            self.workspace_ids[entry.key] = entry.id
        if not entry.key:
            self.workspace_tool, self.file_names = entry.tool, []

    async def save(self, client: AsyncClient) -> None:
        while self.stored and self._unsaved:
            # A batch whose reply was lost is sent again as it was, which the runtime recognises.
            self._batch = self._batch or self._next_batch()
            request = api.AppendConversationRequest(
                conversation_id=self.id, expected_length=self._length, entries=self._batch
            )
            try:
                stub = client.service(ConversationsStub)
                reply = await stub.AppendConversation(request, timeout=_RPC_SECONDS)
            except RpcError as error:
                if error.code is not grpc.StatusCode.ABORTED:
                    raise
                raise ConversationError(
                    f"Another run has changed conversation {self.id!r}. Open it again to go on."
                ) from None
            del self._unsaved[: len(self._batch)]
            self._length, self._batch = reply.length, []

    def _next_batch(self) -> list[bytes]:
        batch: list[bytes] = []
        size = 0
        for entry in self._unsaved[:_BATCH_ENTRIES]:
            data = _FORMAT + msgspec.json.encode(entry)
            # A result with images can be larger than a batch, and then goes alone.
            if (size := size + len(data)) > _BATCH_BYTES and batch:
                break
            batch.append(data)
        return batch
