"""protovalidate's verdict on a message, in this process or, run as a script, in one of its own.

It imports nothing of Toolcell's, so that the script starts fast and stays small.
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
_MAX_BREACHES = 20_000
_MAX_GROWTH = 128 * 1024 * (1024 if sys.platform == "darwin" else 1)


class RuleViolation(NamedTuple):
    path: tuple[str | int, ...]
    """To the value, in the message's JSON."""
    rule_id: str
    message: str
    """Empty if the rule gives none, or too long a one."""
    is_custom: bool
    for_key: bool


class ValidationResult(NamedTuple):
    breaches: list[RuleViolation]
    error: str = ""
    """Why a rule could not be compiled or evaluated."""
    compiles: bool = True


class Question(NamedTuple):
    namespace: int
    files: list[bytes]
    """Those that the namespace lacks, imports first."""
    type_name: str
    message: bytes
    first_only: bool
    cpu_seconds: float


class Answer(NamedTuple):
    verdict: ValidationResult
    cpu_seconds: float
    is_bloated: bool


class RuleEvaluator:
    """Compiles each message type's rules once. It knows types by name, so it serves one pool."""

    def __init__(self) -> None:
        import protovalidate

        self._native = protovalidate.Validator()
        self._errors = (protovalidate.CompilationError, protovalidate.EvaluationError)

    def verdict(self, message: Message, *, first_only: bool = False) -> ValidationResult:
        try:
            found = self._native.collect_violations(message, fail_fast=first_only)
        except self._errors as error:
            compiles = not isinstance(error, self._errors[0])
            return ValidationResult(
                [], str(error)[:MAX_MESSAGE_CHARACTERS] or "it failed", compiles
            )
        return ValidationResult([_breach(each.proto) for each in islice(found, _MAX_BREACHES)])


def _breach(violation: Any) -> RuleViolation:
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
    namespaces: dict[int, tuple[descriptor_pool.DescriptorPool, RuleEvaluator]] = {}
    while True:
        question = msgspec.msgpack.decode(runtime.recv_bytes(), type=Question)
        if question.namespace not in namespaces:
            namespaces[question.namespace] = descriptor_pool.DescriptorPool(), RuleEvaluator()
        pool, judge = namespaces[question.namespace]
        for file in question.files:
            pool.AddSerializedFile(file)
        began = time.process_time()
        # The signal ends the process even inside native code. It counts CPU time, so a busy
        # machine fails no rule.
        signal.setitimer(signal.ITIMER_PROF, question.cpu_seconds)
        message_class = message_factory.GetMessageClass(
            pool.FindMessageTypeByName(question.type_name)
        )
        message = message_class.FromString(question.message)
        verdict = judge.verdict(message, first_only=question.first_only)
        signal.setitimer(signal.ITIMER_PROF, 0)
        growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - at_start
        answer = Answer(verdict, time.process_time() - began, growth > _MAX_GROWTH)
        runtime.send_bytes(msgspec.msgpack.encode(answer))
        del question, message


if __name__ == "__main__":
    with suppress(EOFError):
        _serve(Connection(sys.stdin.fileno()))
