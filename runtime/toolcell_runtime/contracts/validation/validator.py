"""Evaluates a folder's protovalidate rules and JSON Schemas, in a subprocess if they may be costly.

CEL and patterns are programs by an author who is not trusted, and protovalidate can neither count
their cost nor stop them. So they run in a worker process that is killed when its budget is spent.
Other rules cost no more than reading the value does, and run in this process.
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
    RuleEvaluator,
    ValidationResult,
    WorkerRequest,
    WorkerResponse,
)
from toolcell_runtime.core.limits import MIB

_CPU_SECONDS = 1
_CPU_SECONDS_PER_MIB = 2
_MAX_WORKERS = 4

_numbers = itertools.count()
_worker_slots = threading.Semaphore(_MAX_WORKERS)
_idle: list["_Worker"] = []


class OverBudget(Exception):
    """The rules used up their CPU time or memory. The message gives the limits."""


class EvaluatorGroup:
    """Folders of one descriptor pool that share a RuleEvaluator, here and in each worker."""

    def __init__(self) -> None:
        self.number = next(_numbers)
        self.files = 0

    @cached_property
    def in_process(self) -> RuleEvaluator:
        return RuleEvaluator()


class Validator:
    """Evaluates one folder's rules."""

    def __init__(self, group: EvaluatorGroup, *, in_subprocess: bool) -> None:
        self._group = group
        self.in_subprocess = in_subprocess
        """If so, a check may take seconds, and the event loop must not wait for one."""
        self.cpu_seconds = 0.0
        """The CPU time that its checks have used in worker processes."""

    def validate(self, message: Message, *, first_only: bool = False) -> ValidationResult:
        if not self.in_subprocess:
            return self._group.in_process.validate(message, first_only=first_only)
        data, descriptor = message.SerializePartialToString(), message.DESCRIPTOR
        request = WorkerRequest(data, self._group.number, descriptor.full_name, first_only)
        return self._in_worker(request, descriptor.file)

    def validate_json(self, schema: str, data: bytes) -> ValidationResult:
        """Checks JSON against a JSON Schema, always in a worker."""
        return self._in_worker(WorkerRequest(data, schema=schema))

    def _in_worker(self, request: WorkerRequest, file: Any = None) -> ValidationResult:
        budget = _CPU_SECONDS + _CPU_SECONDS_PER_MIB * len(request.message) / MIB
        with _worker_slots:
            worker = _take_worker()
            files = tuple(worker.unsent_files(request.group, file)) if file else ()
            response = worker.ask(request._replace(files=files, cpu_seconds=budget))
            if response and not response.grew_too_large:
                _idle.append(worker)
            else:
                worker.close()
        self.cpu_seconds += response.cpu_seconds if response else budget
        if not response:
            memory = evaluator.MAX_MEMORY_BYTES // MIB
            raise OverBudget(f"need more than {budget:.0f} s of CPU time or {memory} MiB of memory")
        return response.result


class _Worker:
    def __init__(self) -> None:
        self._known: set[tuple[int, str]] = set()
        self._connection, theirs = Pipe()
        with theirs:
            # Its output may quote a value, so is dropped. It exits when its stdin is closed.
            self.process = subprocess.Popen(
                [sys.executable, "-P", evaluator.__file__],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )

    def unsent_files(self, group: int, file: Any) -> Iterator[bytes]:
        """The file and its imports, except those that this worker already has."""
        if (group, file.name) not in self._known:
            self._known.add((group, file.name))
            for imported in file.dependencies:
                yield from self.unsent_files(group, imported)
            yield file.serialized_pb

    def ask(self, request: WorkerRequest) -> WorkerResponse | None:
        try:
            self._connection.send_bytes(msgspec.msgpack.encode(request))
            return msgspec.msgpack.decode(self._connection.recv_bytes(), type=WorkerResponse)
        except (EOFError, OSError):
            return None

    def close(self) -> None:
        self._connection.close()
        self.process.kill()
        self.process.wait()


def _take_worker() -> _Worker:
    while True:
        try:
            worker = _idle.pop()
        except IndexError:
            return _Worker()
        if worker.process.poll() is None:
            return worker
        worker.close()


@atexit.register
def _close_idle() -> None:
    while _idle:
        _idle.pop().close()
