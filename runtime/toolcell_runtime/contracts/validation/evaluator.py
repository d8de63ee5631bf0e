"""Runs protovalidate or a JSON Schema on a value. As a script, it is the worker of `validator`.

It imports almost nothing of Toolcell's, so that the worker starts fast and stays small.
"""

import json
import resource
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial, reduce
from itertools import islice
from multiprocessing.connection import Connection
from operator import getitem
from typing import Any, NamedTuple

import msgspec
from google.protobuf import descriptor_pool, message_factory
from google.protobuf.message import Message

from toolcell_runtime.core.workers import peak_memory_bytes

MAX_MESSAGE_CHARACTERS = 1000
MAX_MEMORY_BYTES = 2**30
_MAX_VIOLATIONS = 20_000
_MAX_SCHEMA_VIOLATIONS = 20
_MAX_QUOTED_SCHEMA = 300
_MAX_GROWTH = 128 * 2**20


class RuleViolation(NamedTuple):
    path: tuple[str | int, ...]
    """The path to the value, in the message's JSON."""
    rule_id: str
    message: str
    """Empty if the rule gives none, or too long a one."""
    is_custom: bool
    for_key: bool


class ValidationResult(NamedTuple):
    violations: list[RuleViolation]
    error: str = ""
    """Why a rule could not be compiled or evaluated."""
    compiles: bool = True


class WorkerRequest(NamedTuple):
    message: bytes
    group: int = 0
    type_name: str = ""
    first_only: bool = False
    schema: str = ""
    """If set, `message` is JSON, to check against this JSON Schema."""
    files: tuple[bytes, ...] = ()
    """The descriptors that the group lacks, imports first."""
    cpu_seconds: float = 0


class WorkerResponse(NamedTuple):
    result: ValidationResult
    cpu_seconds: float
    grew_too_large: bool


class RuleEvaluator:
    """Compiles each message type's rules once. It knows types by name, so it serves one pool."""

    def __init__(self) -> None:
        import protovalidate

        self._native = protovalidate.Validator()
        self._errors = (protovalidate.CompilationError, protovalidate.EvaluationError)

    def validate(self, message: Message, *, first_only: bool = False) -> ValidationResult:
        try:
            found = self._native.collect_violations(message, fail_fast=first_only)
        except self._errors as error:
            reason = str(error)[:MAX_MESSAGE_CHARACTERS] or "it failed"
            return ValidationResult([], reason, compiles=not isinstance(error, self._errors[0]))
        return ValidationResult([_violation(each.proto) for each in islice(found, _MAX_VIOLATIONS)])


def _violation(violation: Any) -> RuleViolation:
    rule = violation.rule.elements[-1].field_name if violation.rule else "cel"
    return RuleViolation(
        tuple(_path(violation)),
        violation.rule_id[:MAX_MESSAGE_CHARACTERS],
        violation.message if len(violation.message) <= MAX_MESSAGE_CHARACTERS else "",
        rule in ("cel", "cel_expression") or rule.startswith("["),
        violation.for_key,
    )


def _path(violation: Any) -> Iterator[str | int]:
    for element in violation.field.elements if violation.field else ():
        yield element.field_name
        if subscript := element.subscript:
            is_text = subscript.field in ("index", "string_key")
            yield subscript.value if is_text else str(subscript.value).lower()


def validate_json(schema: str, data: bytes) -> ValidationResult:
    """The messages quote the schema and never the value, which may be a secret."""
    try:
        document, validator = _compiled(schema)
    except (ValueError, RecursionError) as reason:
        return ValidationResult([], str(reason).split("\n")[0][:_MAX_QUOTED_SCHEMA], compiles=False)
    value = json.loads(data)
    if validator.is_valid(value):
        return ValidationResult([])
    violations = []
    for error in map(_most_specific, islice(validator.iter_errors(value), _MAX_SCHEMA_VIOLATIONS)):
        keyword = str(error.kind.name)
        try:
            wanted = json.dumps(reduce(getitem, error.schema_path, document), ensure_ascii=False)
        except (LookupError, TypeError):
            wanted = ""
        if len(wanted) > _MAX_QUOTED_SCHEMA:
            wanted = f"{wanted[:_MAX_QUOTED_SCHEMA]}..."
        message = f"it must satisfy {keyword}: {wanted}".removesuffix(": ")
        path = tuple(error.instance_path)
        violations.append(RuleViolation(path, f"schema.{keyword}", message, False, False))
    return ValidationResult(violations)


@lru_cache(256)
def _compiled(schema: str) -> tuple[Any, Any]:
    import jsonschema_rs

    document = json.loads(schema)
    # `offline` keeps a $ref from reaching the network or the disk.
    return document, jsonschema_rs.Draft202012Validator(document, offline=True, mask="the value")


def _most_specific(error: Any) -> Any:
    """For a value that fits no alternative, the fault in the one that it came closest to."""
    branches = [errors for errors in getattr(error.kind, "context", ()) if errors]
    depth = len(error.instance_path)
    close = [
        errors
        for errors in branches
        if not any(
            (each.kind.name in ("type", "const", "enum") and len(each.instance_path) == depth)
            or (each.kind.name == "const" and len(each.instance_path) == depth + 1)
            for each in errors
        )
    ]
    return _most_specific(close[0][0]) if len(close) == 1 else error


def _validate_message(
    pool: descriptor_pool.DescriptorPool, evaluator: RuleEvaluator, request: WorkerRequest
) -> ValidationResult:
    message_class = message_factory.GetMessageClass(pool.FindMessageTypeByName(request.type_name))
    message = message_class.FromString(request.message)
    return evaluator.validate(message, first_only=request.first_only)


def _serve(runtime: Connection) -> None:
    # A core file would hold the arguments.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # The limit is lower already.
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    at_start = peak_memory_bytes()
    groups: dict[int, tuple[descriptor_pool.DescriptorPool, RuleEvaluator]] = {}
    while True:
        request = msgspec.msgpack.decode(runtime.recv_bytes(), type=WorkerRequest)
        if request.schema:
            check = partial(validate_json, request.schema, request.message)
        else:
            if request.group not in groups:
                groups[request.group] = descriptor_pool.DescriptorPool(), RuleEvaluator()
            pool, evaluator = groups[request.group]
            for file in request.files:
                pool.AddSerializedFile(file)
            check = partial(_validate_message, pool, evaluator, request)
        began = time.process_time()
        # The signal ends the process even inside native code. It counts CPU time, so a busy
        # machine fails no rule.
        signal.setitimer(signal.ITIMER_PROF, request.cpu_seconds)
        result = check()
        signal.setitimer(signal.ITIMER_PROF, 0)
        growth = peak_memory_bytes() - at_start
        response = WorkerResponse(result, time.process_time() - began, growth > _MAX_GROWTH)
        runtime.send_bytes(msgspec.msgpack.encode(response))
        del request, check


if __name__ == "__main__":
    with suppress(EOFError):
        _serve(Connection(sys.stdin.fileno()))
