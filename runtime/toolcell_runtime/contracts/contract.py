"""One tool's contract: what it is called, how it is described, and what it accepts and returns."""

import asyncio
import hashlib
import json
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from google.protobuf.message import Message

from toolcell.v1 import runtime_pb2, tool_pb2
from toolcell.v1.record_pb2 import ContractFile
from toolcell_runtime.contracts.json_schema.dialects import ANTHROPIC_STRICT, OPENAI_STRICT, adapt
from toolcell_runtime.contracts.json_schema.writer import PLAIN, schema_of
from toolcell_runtime.contracts.names import TOOL_NAME, tool_name
from toolcell_runtime.contracts.protos.standard import standard_file, with_imports
from toolcell_runtime.contracts.protos.symbols import Symbol, index
from toolcell_runtime.contracts.scalars import BadValue
from toolcell_runtime.contracts.shape_builder import RuleResults, ShapeBuilder
from toolcell_runtime.contracts.shapes import Record
from toolcell_runtime.contracts.validation.json_parser import parse
from toolcell_runtime.contracts.validation.messages import to_plain
from toolcell_runtime.contracts.validation.redaction import unchecked_pointers
from toolcell_runtime.contracts.validation.validator import EvaluatorGroup, Validator
from toolcell_runtime.contracts.validation.values import Checker, Values
from toolcell_runtime.contracts.validation.violations import invalid
from toolcell_runtime.core import offload
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.core.limits import MAX_ARGUMENT_BYTES, MAX_RESULT_BYTES, MIB, is_too_large

_MAX_FOLDER_SCHEMA_BYTES = 16 * MIB
_MAX_INLINE_BYTES = 16 * 1024
_HANDLER = re.compile(r"\w+(\.\w+)*:\w+")


@dataclass(eq=False)
class Definitions:
    """The compiled files and the validator that the tools of one folder share."""

    folder: Path
    files: Mapping[str, FileDescriptorProto]
    sources: Mapping[str, str]
    origins: Mapping[str, Path]
    symbols: Mapping[str, Symbol]
    validator: Validator
    rule_results: RuleResults
    bytes_left: int = _MAX_FOLDER_SCHEMA_BYTES

    @cached_property
    def extensions(self) -> list[str]:
        return [name for name, symbol in self.symbols.items() if symbol.kind == "extension"]

    @cached_property
    def records(self) -> dict[str, ContractFile]:
        return {
            name: _record(file, self.sources.get(name, "")) for name, file in self.files.items()
        }

    @cached_property
    def thread(self) -> ThreadPoolExecutor:
        """A thread for each folder, so that its slow checks delay no other folder's."""
        return ThreadPoolExecutor(1, "contract")


def _record(file: FileDescriptorProto, source: str) -> ContractFile:
    data = file.SerializeToString(deterministic=True)
    halves = hashlib.sha256(data).digest() + hashlib.sha256(source.encode()).digest()
    digest = hashlib.sha256(halves).hexdigest()
    return ContractFile(digest=digest, name=file.name, file_descriptor=data, source=source)


@cache
def _standard_record(name: str) -> ContractFile:
    return _record(standard_file(name) or FileDescriptorProto(), "")


class Contract:
    """One tool's name, schemas and validation, built by `load` from an RPC in a .proto file.

    It never changes, and `digest` identifies it. Building one raises SetupError if the RPC is not a
    valid tool. Its checks return Values or raise Invalid.
    """

    def __init__(
        self, method: MethodDescriptor, options: tool_pb2.ToolOptions, definitions: Definitions
    ) -> None:
        symbol = definitions.symbols[method.full_name]
        self.name = tool_name(method.name, options)
        self.description = symbol.comment
        self.category = options.category or method.containing_service.file.package
        self.folder = definitions.folder
        self.place = symbol.place
        self.options = options
        self.method = method
        self.definitions = definitions
        if problem := self._problem(symbol.proto):
            raise SetupError(f"{self.place}: {problem}")

        builder = ShapeBuilder(
            definitions.symbols,
            definitions.validator,
            definitions.rule_results,
            self.place,
            verbatim=options.verbatim,
        )
        try:
            self.request = builder.root(method.input_type)
            self.response = builder.root(method.output_type)
        finally:
            definitions.bytes_left -= builder.size
        self.request_class = message_factory.GetMessageClass(method.input_type)
        self.response_class = message_factory.GetMessageClass(method.output_type)
        self.digest = self._digest([method.full_name, *builder.names, *definitions.extensions])
        if builder.definitions:
            referred = json.dumps([self.digest, builder.definitions], sort_keys=True)
            self.digest = hashlib.sha256(referred.encode()).hexdigest()
        validator = definitions.validator
        self._arguments = Checker(self.request, self.request_class, validator, (self, "_arguments"))
        self._result = Checker(self.response, self.response_class, validator, (self, "_result"))
        self.has_sensitive = self._arguments.has_secrets
        # Cached on the instance, so that the entries go when a reload drops the contract.
        self._adapt, self._schema_of = cache(adapt), cache(schema_of)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker process builds its own copy from the descriptors."""
        definitions = self.definitions
        files = FileDescriptorSet(file=with_imports(definitions.files, definitions.files))
        return _rebuilt, (
            files.SerializeToString(deterministic=True),
            frozenset(definitions.files),
            self.method.full_name,
            self.options.SerializeToString(),
            definitions.validator.in_subprocess,
        )

    @property
    def files(self) -> list[FileDescriptorProto]:
        """The tool's file and all that it imports, imports first."""
        return with_imports([self.method.containing_service.file.name], self.definitions.files)

    @property
    def records(self) -> list[ContractFile]:
        """`files`, as the ledger keeps them."""
        own = self.definitions.records
        return [own.get(file.name) or _standard_record(file.name) for file in self.files]

    @property
    def descriptor_set(self) -> bytes:
        # Not kept: with its imports it is some 70 KB for each of hundreds of tools.
        return FileDescriptorSet(file=self.files).SerializeToString(deterministic=True)

    @property
    def sources(self) -> dict[str, str]:
        sources = self.definitions.sources
        return {file.name: sources[file.name] for file in self.files if file.name in sources}

    def request_in(self, dialect: int) -> Record:
        return self._adapt(self.request, dialect)

    def input_schema(self, dialect: int = PLAIN) -> str:
        return self._schema_of(self.request_in(dialect), dialect)

    def output_schema(self) -> str:
        return self._schema_of(self.response, runtime_pb2.DIALECT_MCP, is_result=True)

    async def checked(self, size: int, check: Callable[..., Values], *given: Any) -> Values:
        """Runs one of the three checks below, off the event loop unless it is sure to be quick."""
        checker = self._result if check == self.check_result else self._arguments
        if size <= _MAX_INLINE_BYTES and not checker.may_be_slow:
            return check(*given)
        if _has_many_values(given[0], size):
            if check == self.arguments_from:  # Its class cannot be pickled.
                check, given = self._arguments_from_bytes, (given[0].SerializePartialToString(),)
            return Values(*await offload.run_if(True, _parts_of, check, *given), checker)
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self.definitions.thread, check, *given)

    def sensitive_in_invalid(self, text: str) -> list[str]:
        """JSON pointers to all that may be sensitive in arguments that failed their check."""
        return unchecked_pointers(text, self.request)

    def decode_arguments(self, text: str, dialect: int = PLAIN) -> Values:
        data = text.encode(errors="surrogatepass").removeprefix(b"\xef\xbb\xbf")
        value = _parse("The input", data, MAX_ARGUMENT_BYTES, self._arguments)
        return self._arguments.check(
            {} if value is None else value,
            self.request_in(dialect),
            # Models write null for "not given" whatever the schema says.
            null_is_absent=dialect != PLAIN,
            # Some models and MCP clients send every value as a string.
            unquote=dialect != PLAIN,
            # OpenAI's strict mode has no other way to leave a field out.
            keep_null=dialect != OPENAI_STRICT,
            # Anthropic's strict mode does not promise an enum's capitalisation.
            any_case=dialect == ANTHROPIC_STRICT,
        )

    def arguments_from(self, message: Message) -> Values:
        known = type(message)()
        known.CopyFrom(message)
        known.DiscardUnknownFields()
        if len(known.SerializePartialToString()) != len(message.SerializePartialToString()):
            raise invalid(
                f"The request has fields that {self.name} does not know, which would be lost. "
                "Generate the stub again from `toolcell export`."
            )
        return self._arguments.check(to_plain(self.request, message), self.request)

    def _arguments_from_bytes(self, data: bytes) -> Values:
        return self.arguments_from(self.request_class.FromString(data))

    def check_result(self, data: bytes) -> Values:
        value = _parse("The result", data, MAX_RESULT_BYTES, self._result)
        if value is None and not self.response.fields:
            value = {}
        # A compiled tool may well print with its language's ProtoJSON library.
        proto_json = not self.options.verbatim
        return self._result.check(
            value, self.response, null_is_absent=True, proto_json=proto_json, is_result=True
        )

    def schema_problems(self) -> list[str]:
        """Why a JSON Schema in the options cannot be compiled, which would fail every call."""
        return [problem for each in (self._arguments, self._result) if (problem := each.compile())]

    def _problem(self, method: Any) -> str:
        options = self.options
        if self.definitions.bytes_left < 0:
            return "the schemas of this folder's tools are over 16 MiB together. Split the folder."
        if not TOOL_NAME.fullmatch(self.name):
            return f"the name {self.name!r} is not 1 to 64 of A-Z a-z 0-9 _ -. Set another `name`."
        if method.client_streaming or method.server_streaming:
            return "a tool takes one request and gives one response. Remove `stream`."
        if bool(options.handler) == bool(options.command):
            return 'set either `handler: "module:function"` or `command`, and not both.'
        if options.handler and not _HANDLER.fullmatch(options.handler):
            return f'the handler {options.handler!r} is not "module:function". Use that form.'
        return ""

    def _digest(self, names: list[str]) -> str:
        """Covers only the symbols that this tool uses, not formatting or other tools."""
        digest = hashlib.sha256()
        for name in sorted(set(names)):
            if symbol := self.definitions.symbols.get(name):
                definition = symbol.proto.SerializeToString(deterministic=True)
                for part in (name.encode(), definition, symbol.comment.encode()):
                    digest.update(len(part).to_bytes(4) + part)
        return digest.hexdigest()


@lru_cache(16)
def _rebuilt(
    descriptor_set: bytes, own: frozenset[str], method: str, options: bytes, in_subprocess: bool
) -> Contract:
    pool, files = descriptor_pool.DescriptorPool(), {}
    for file in FileDescriptorSet.FromString(descriptor_set).file:
        pool.Add(file)
        if file.name in own:
            files[file.name] = file
    origins = {name: Path(name) for name in files}
    symbols = index(files.values(), origins)
    validator = Validator(EvaluatorGroup(), in_subprocess=in_subprocess)
    definitions = Definitions(Path(), files, {}, origins, symbols, validator, RuleResults())
    tool = tool_pb2.ToolOptions.FromString(options)
    return Contract(pool.FindMethodByName(method), tool, definitions)


def _parts_of(check: Callable[..., Values], *given: object) -> tuple[bytes, list[str]]:
    values = check(*given)
    return values.json, values.sensitive


def _has_many_values(given: str | bytes | Message, size: int) -> bool:
    if not isinstance(given, Message):
        return offload.has_many_values(given)
    # In a message, one byte can be a value.
    nests = (field.is_repeated or field.message_type for field, _ in given.ListFields())
    return size > offload.MANY_VALUES and any(nests)


def _parse(subject: str, data: bytes, limit: int, checker: Checker) -> Any:
    if is_too_large(data, limit):
        raise invalid(f"{subject} is {len(data):,} bytes, over the limit of {limit // MIB} MiB.")
    try:
        return parse(data, has_secrets=checker.has_secrets) if data and not data.isspace() else {}
    except BadValue as error:
        raise invalid(f"{subject} {error}.") from None
