"""Where a folder's rules are evaluated.

CEL and patterns are programs by an author who is not trusted, and protovalidate can neither count
their cost nor stop them. So they run in a child process that dies when its budget is spent. Other
rules cost no more than reading the value does, and run here.
"""

import atexit
import itertools
import subprocess
import sys
import threading
from collections.abc import Iterator
from functools import cached_property
from multiprocessing import Pipe
from typing import Any

import msgspec
from google.protobuf.message import Message

from toolcell_runtime.contracts.validation import evaluator
from toolcell_runtime.contracts.validation.evaluator import (
    Answer,
    Question,
    RuleEvaluator,
    ValidationResult,
)
from toolcell_runtime.core.limits import MIB

_CPU_SECONDS = 1
_CPU_SECONDS_PER_MIB = 2
_MAX_CHILDREN = 4

_numbers = itertools.count()
_places = threading.Semaphore(_MAX_CHILDREN)
_idle: list["_Child"] = []


class OverBudget(Exception):
    """The message says what the budget was."""


class Namespace:
    """Folders of one pool whose compiled rules are kept together, wherever that is."""

    def __init__(self) -> None:
        self.number = next(_numbers)
        self.files = 0

    @cached_property
    def judge(self) -> RuleEvaluator:
        return RuleEvaluator()


class Validator:
    """Evaluates one folder's rules."""

    def __init__(self, namespace: Namespace, *, apart: bool) -> None:
        self._namespace = namespace
        self.apart = apart
        """Whether a verdict may take seconds, so that the event loop must not wait for one."""
        self.cpu_seconds = 0.0
        """What its evaluator have cost in child processes."""

    def verdict(self, message: Message, *, first_only: bool = False) -> ValidationResult:
        if not self.apart:
            return self._namespace.judge.verdict(message, first_only=first_only)
        data = message.SerializePartialToString()
        budget = _CPU_SECONDS + _CPU_SECONDS_PER_MIB * len(data) / MIB
        descriptor, number = message.DESCRIPTOR, self._namespace.number
        with _places:
            child = _living_child()
            files = list(child.lacking(number, descriptor.file))
            answer = child.ask(
                Question(number, files, descriptor.full_name, data, first_only, budget)
            )
            if answer and not answer.is_bloated:
                _idle.append(child)
            else:
                child.close()
        self.cpu_seconds += answer.cpu_seconds if answer else budget
        if not answer:
            memory = evaluator.MAX_MEMORY_BYTES // MIB
            raise OverBudget(f"need more than {budget:.0f} s of CPU time or {memory} MiB of memory")
        return answer.verdict


class _Child:
    def __init__(self) -> None:
        self._known: set[tuple[int, str]] = set()
        self._connection, theirs = Pipe()
        with theirs:
            # What it prints as it dies may quote a value. It ends with the runtime's end of stdin.
            self.process = subprocess.Popen(
                [sys.executable, "-P", evaluator.__file__],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )

    def lacking(self, namespace: int, file: Any) -> Iterator[bytes]:
        """The file and its imports, but for those that an earlier question brought."""
        if (namespace, file.name) not in self._known:
            self._known.add((namespace, file.name))
            for imported in file.dependencies:
                yield from self.lacking(namespace, imported)
            yield file.serialized_pb

    def ask(self, question: Question) -> Answer | None:
        try:
            self._connection.send_bytes(msgspec.msgpack.encode(question))
            return msgspec.msgpack.decode(self._connection.recv_bytes(), type=Answer)
        except (EOFError, OSError):
            return None

    def close(self) -> None:
        self._connection.close()
        self.process.kill()
        self.process.wait()


def _living_child() -> _Child:
    while True:
        try:
            child = _idle.pop()
        except IndexError:
            return _Child()
        if child.process.poll() is None:
            return child
        child.close()


@atexit.register
def _close_idle() -> None:
    while _idle:
        _idle.pop().close()
