"""The runtime's end of one helper container, and of the sandboxes that are forked in it."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

from toolcell_images.guest import frames
from toolcell_images.guest.fork import messages
from toolcell_runtime.sandbox.engines.docker.engine import DockerContainer, DockerEngine
from toolcell_runtime.sandbox.engines.engine import ContainerExit, EngineError, Receiver
from toolcell_runtime.sandbox.engines.fork import privileges
from toolcell_runtime.sandbox.engines.fork.preloading import Plan
from toolcell_runtime.sandbox.engines.jail import jail_of
from toolcell_runtime.sandbox.requests import marshalled
from toolcell_runtime.sandbox.spec import Spec

_log = logging.getLogger(__name__)

_KILL_SECONDS = 10
_PING_SECONDS = 10


@dataclass
class _Template:
    number: int
    sandboxes: int = 0
    last_used: float = 0.0


class Helper:
    """One helper container, and the `Receiver` of the stream that all its sandboxes share."""

    _container: DockerContainer

    def __init__(self) -> None:
        self.problem = ""
        """Why it has ended, once it has."""
        self.id = ""
        self._loop = asyncio.get_running_loop()
        self._decoder = frames.Decoder()
        self._numbers = itertools.count(1)
        self._templates = {b"": _Template(messages.FIRST_TEMPLATE, last_used=time.monotonic())}
        self._sandboxes: dict[int, tuple[ForkedSandbox, _Template]] = {}
        self._answered = asyncio.Event()
        self._outgoing: list[bytes] = []

    async def start(self, docker: DockerEngine, spec: Spec, seconds: float) -> None:
        """Return once it has made a trial sandbox with the spec's image, folders and limits."""
        self._container = await docker.start(spec, self, privileges.helper_container)
        self.id = self._container.id
        settings = marshalled(denied_calls=privileges.SYSTEM_CALLS, jail=jail_of(spec)._asdict())
        try:
            await self._ask(messages.CONFIGURE, settings, seconds)
        except EngineError as error:
            await self.remove()
            raise EngineError(
                f"The fork engine cannot confine a sandbox here: {self._stderr() or error}\n"
                'Set engine = "docker" under [sandbox], which needs no privileged container.'
            ) from error

    def fork(self, plan: Plan, receiver: Receiver) -> "ForkedSandbox":
        """Does not wait: bytes that are written to the sandbox queue behind its start."""
        if not (template := self._templates.get(plan.preload)):
            template = self._templates[plan.preload] = _Template(next(self._numbers))
            self.send(messages.ADD_TEMPLATE, template.number, plan.preload)
        number = next(self._numbers)
        sandbox = ForkedSandbox(self, number, plan.settings, receiver)
        self._sandboxes[number] = sandbox, template
        template.sandboxes += 1
        self.send(messages.START, number, messages.NUMBER.pack(template.number) + plan.jail)
        return sandbox

    def send(self, kind: int, number: int = 0, body: bytes = b"") -> None:
        """Messages of one turn of the event loop go in one write, which wakes three processes."""
        if not self._outgoing:
            self._loop.call_soon(self._flush)
        self._outgoing.append(messages.encode(kind, number, body))

    def _flush(self) -> None:
        self._container.write(b"".join(self._outgoing))
        self._outgoing.clear()

    def drop_templates(self, unused_since: float) -> bool:
        """End the templates that have had no sandbox since then. True if that is all of them."""
        idle = [
            preload
            for preload, template in self._templates.items()
            if not template.sandboxes and template.last_used < unused_since
        ]
        all_idle = len(idle) == len(self._templates)
        for preload in filter(None, idle):
            self.send(messages.DROP_TEMPLATE, self._templates.pop(preload).number)
        return all_idle

    async def remove_if_stuck(self) -> None:
        try:
            await self._ask(messages.PING, b"", _PING_SECONDS)
        except EngineError:
            await self.remove()

    async def remove(self) -> None:
        await self._container.remove()

    async def _ask(self, kind: int, body: bytes, seconds: float) -> None:
        if not self.problem:
            self._answered.clear()
            self.send(kind, body=body)
        try:
            await asyncio.wait_for(self._answered.wait(), seconds)
        except TimeoutError:
            raise EngineError(f"Its helper did not answer within {seconds:g} s.") from None
        if self.problem:
            raise EngineError(self.problem)

    def data_received(self, data: bytes) -> None:
        for kind, payload in self._decoder.feed(data):
            number, body = messages.split(payload)
            if kind == messages.DATA:
                self._sandboxes[number][0].receiver.data_received(body)
            elif kind == messages.CREDIT:
                self._sandboxes[number][0].add_credit(*messages.NUMBER.unpack(body))
            elif kind == messages.PONG:
                self._answered.set()
            elif kind == messages.ENDED:
                sandbox, template = self._sandboxes.pop(number)
                template.sandboxes -= 1
                template.last_used = time.monotonic()
                code, out_of_memory = messages.EXIT.unpack_from(body)
                stderr = body[messages.EXIT.size :].decode(errors="replace")
                sandbox.end(ContainerExit(code, out_of_memory, stderr))

    def _stderr(self) -> str:
        return self._container.stream.stderr_tail.decode(errors="replace").strip()

    def stream_ended(self) -> None:
        if self._sandboxes and (cause := self._stderr()):
            _log.error("The fork engine's helper %s ended: %s", self.id[:12], cause)
        self.problem = "The fork engine's helper container ended."
        self._answered.set()
        while self._sandboxes:
            _, (sandbox, _) = self._sandboxes.popitem()
            sandbox.end(None)


class ForkedSandbox:
    """A `Container`. What its window does not admit waits here, clear of the shared stream."""

    engine = "fork"

    def __init__(
        self, helper: Helper, number: int, settings: Mapping[str, object], receiver: Receiver
    ) -> None:
        self.settings = settings
        self.id = f"{helper.id[:12]}-{number}"
        self.receiver = receiver
        self._helper = helper
        self._number = number
        self._credit = frames.WINDOW_BYTES
        self._queued: deque[memoryview] = deque()
        self._drained = asyncio.Event()
        self._drained.set()
        self._ended = asyncio.Event()
        self._exit: ContainerExit | None = None

    def write(self, data: bytes) -> None:
        if not self._ended.is_set():
            self._queued.append(memoryview(data))
            self.add_credit(0)

    def add_credit(self, count: int) -> None:
        self._credit += count
        while self._queued and self._credit:
            data = self._queued.popleft()
            if len(data) > self._credit:
                self._queued.appendleft(data[self._credit :])
                data = data[: self._credit]
            self._credit -= len(data)
            self._helper.send(messages.DATA, self._number, bytes(data))
        if self._queued:
            self._drained.clear()
        else:
            self._drained.set()

    async def drain(self) -> None:
        await self._drained.wait()

    def end(self, exited: ContainerExit | None) -> None:
        """`exited` is None if the helper itself has ended."""
        self._exit = exited
        self._queued.clear()
        self._drained.set()
        self._ended.set()
        self.receiver.stream_ended()

    def mark_in_use(self) -> None:
        """Nothing evicts a fork."""

    async def kill(self) -> None:
        if not self._ended.is_set():
            self._helper.send(messages.KILL, self._number)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_KILL_SECONDS):
                    await self._ended.wait()
        if not self._ended.is_set():
            await self._helper.remove_if_stuck()
        if self._helper.problem:
            await self._helper.remove()  # Only Docker can say that its processes are gone.
        elif not self._ended.is_set():
            raise EngineError(f"The sandbox did not end within {_KILL_SECONDS} s of being killed.")

    remove = kill

    async def exit_status(self) -> ContainerExit:
        await self.kill()
        if not self._exit:
            raise EngineError(self._helper.problem)
        if self._exit.exit_code == messages.JAIL_FAILED:
            raise EngineError(f"A sandbox could not be confined: {self._exit.stderr_tail.strip()}")
        return self._exit
