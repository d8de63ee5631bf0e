"""Runs protovalidate on a message. Run as a script, it is the worker process of `validator`.

It imports nothing of Toolcell's, so that the worker starts fast and stays small.
"""

import resource
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import msgspec
from google.protobuf import descriptor_pool, message_factory
from google.protobuf.message import Message

MAX_MESSAGE_CHARACTERS = 1000
MAX_MEMORY_BYTES = 2**30
_MAX_VIOLATIONS = 20_000
_MAX_GROWTH = 128 * 1024 * (1024 if sys.platform == "darwin" else 1)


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
    group: int
    files: list[bytes]
    """The descriptors that the group lacks, imports first."""
    type_name: str
    message: bytes
    first_only: bool
    cpu_seconds: float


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


def _serve(runtime: Connection) -> None:
    # A core file would hold the arguments.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # The limit is lower already.
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    at_start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    groups: dict[int, tuple[descriptor_pool.DescriptorPool, RuleEvaluator]] = {}
    while True:
        request = msgspec.msgpack.decode(runtime.recv_bytes(), type=WorkerRequest)
        if request.group not in groups:
            groups[request.group] = descriptor_pool.DescriptorPool(), RuleEvaluator()
        pool, evaluator = groups[request.group]
        for file in request.files:
            pool.AddSerializedFile(file)
        began = time.process_time()
        # The signal ends the process even inside native code. It counts CPU time, so a busy
        # machine fails no rule.
        signal.setitimer(signal.ITIMER_PROF, request.cpu_seconds)
        message_class = message_factory.GetMessageClass(
            pool.FindMessageTypeByName(request.type_name)
        )
        message = message_class.FromString(request.message)
        result = evaluator.validate(message, first_only=request.first_only)
        signal.setitimer(signal.ITIMER_PROF, 0)
        growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - at_start
        response = WorkerResponse(result, time.process_time() - began, growth > _MAX_GROWTH)
        runtime.send_bytes(msgspec.msgpack.encode(response))
        del request, message


if __name__ == "__main__":
    with suppress(EOFError):
        _serve(Connection(sys.stdin.fileno()))
