"""Evaluates a folder's protovalidate rules and JSON Schemas, in a subprocess if they may be costly.

CEL and patterns are programs by an author who is not trusted, and protovalidate can neither count
their cost nor stop them. So they run in a worker process that is killed when its budget is spent.
Other rules cost no more than reading the value does, and run in this process.
"""

import itertools
from collections.abc import Iterator
from functools import cached_property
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
from toolcell_runtime.core.workers import Worker, WorkerPool

_CPU_SECONDS = 1
_CPU_SECONDS_PER_MIB = 2

_numbers = itertools.count()
_workers = WorkerPool(evaluator.__file__, size=4)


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
        with _workers.borrowed() as worker:
            files = tuple(_unsent_files(worker, request.group, file)) if file else ()
            request = request._replace(files=files, cpu_seconds=budget)
            answer = worker.ask(msgspec.msgpack.encode(request))
            response = msgspec.msgpack.decode(answer, type=WorkerResponse) if answer else None
            if response and response.grew_too_large:
                worker.close()
        self.cpu_seconds += response.cpu_seconds if response else budget
        if not response:
            memory = evaluator.MAX_MEMORY_BYTES // MIB
            raise OverBudget(f"need more than {budget:.0f} s of CPU time or {memory} MiB of memory")
        return response.result


def _unsent_files(worker: Worker, group: int, file: Any) -> Iterator[bytes]:
    """The file and its imports, except those that this worker already has."""
    if (group, file.name) not in worker.known:
        worker.known.add((group, file.name))
        for imported in file.dependencies:
            yield from _unsent_files(worker, group, imported)
        yield file.serialized_pb
