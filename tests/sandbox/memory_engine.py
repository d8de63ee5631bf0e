"""An `Engine` without containers, so that the real Pool and Sandbox can be tested without Docker.

Each container speaks the supervisor's frame protocol, and answers calls from a function that the
test gives. Nothing is isolated and no limit is enforced: containment is tested on real engines.

    async def handler(call):
        call.print("adding")
        return {"sum": call.arguments["a"] + call.arguments["b"]}

    async with memory_pool(MemoryEngine(handler)) as pool:
        sandbox = await pool.take(memory_spec("add"))
"""

import asyncio
import contextlib
import inspect
import json
import marshal

from toolcell_images.guest import frames
from toolcell_runtime.core.limits import MIB, Limits
from toolcell_runtime.images import Program
from toolcell_runtime.sandbox import Pool, SandboxConfig, Spec
from toolcell_runtime.sandbox.engines.engine import ContainerExit, EngineError

PROGRAM = Program("memory", (), b"", "", "tool:handle", (), ())


def memory_spec(tool="tool", version="1", *, limits=None, **fields):
    return Spec(tool, version, PROGRAM, Limits(**limits or {}), **fields)


@contextlib.asynccontextmanager
async def memory_pool(engine, *, keep_warm=True, **settings):
    """A pool on this engine. `settings` are those of the [sandbox] section."""
    pool = Pool(engine, SandboxConfig(**settings), keep_warm=keep_warm)
    try:
        yield pool
    finally:
        await pool.close()
        await engine.close()


class ToolFailure(Exception):
    """Raised by a handler to end its call as TOOL_ERROR."""

    def __init__(self, message, *, transient=False):
        super().__init__(message)
        self.transient = transient


class Call:
    """What a handler is given: the call as it reached the sandbox, and ways to act in it."""

    def __init__(self, container, request, files):
        self.container = container
        self.tool = container.spec.tool
        self.arguments = json.loads(request["arguments"])
        self.context = request["context"]
        self.secrets = request["secrets"]
        self.files = files

    def print(self, text, stream="stdout"):
        kind = frames.STDOUT if stream == "stdout" else frames.STDERR
        self.container.send(kind, text if isinstance(text, bytes) else text.encode())

    def return_file(self, path, content):
        self.container.send(frames.FILE, path.encode() + b"\0" + content)

    async def hang(self):
        """Never returns: the call ends when the runtime sends STOP."""
        await asyncio.Event().wait()

    def die(self, exit_code=1, *, out_of_memory=False):
        """Ends the container with no END frame. With exit code 0 the engine lost it: UNKNOWN."""
        self.container.die(exit_code, out_of_memory=out_of_memory)


class MemoryEngine:
    """`handler(call)`, plain or async, returns the result: JSON as bytes, or a value to encode.

    A test may change the public attributes at any time.
    """

    def __init__(self, handler=lambda call: {}, *, memory_bytes=0):
        self.handler = handler
        self.memory_bytes = memory_bytes
        self.start_seconds = 0
        self.start_errors = []
        """Exceptions, of which each start raises the next."""
        self.on_load = lambda call: None
        """A handler for the warm-up calls. One that fails or hangs makes the tool broken."""
        self.peak_bytes = MIB
        self.down = False
        """While true, starts and pings raise EngineError, and no container answers a PING."""
        self.containers = {}
        """By id, those that have started and have not been removed."""
        self.started = []
        self.calls = []
        """Every call that reached a container, without the warm-up calls."""

    async def start(self, spec, receiver):
        await asyncio.sleep(self.start_seconds)
        await self.ping()
        if self.start_errors:
            raise self.start_errors.pop(0)
        container = MemoryContainer(self, f"memory-{len(self.started)}", spec, receiver)
        self.started.append(container)
        self.containers[container.id] = container
        return container

    async def ping(self):
        if self.down:
            raise EngineError("The in-memory engine does not answer.")

    async def owners(self):
        return {}

    async def sweep(self, container_id):
        if container := self.containers.get(container_id):
            await container.remove()

    async def close(self):
        for container_id in list(self.containers):
            await self.sweep(container_id)


class MemoryContainer:
    engine = "memory"

    def __init__(self, engine, container_id, spec, receiver):
        self.id = container_id
        self.spec = spec
        self.settings = {}
        self.frozen = False
        """While true it ignores every frame, as a stuck supervisor would."""
        self.exit = None
        self._engine = engine
        self._receiver = receiver
        self._loop = asyncio.get_running_loop()
        self._decoder = frames.Decoder()
        self._files = {}
        self._seal = b""
        self._running = None

    def write(self, data):
        if self.exit or self.frozen:
            return
        for kind, payload in self._decoder.feed(data):
            if kind == frames.PING and not self._engine.down:
                self.send(frames.PONG)
            elif kind == frames.FILE:
                name, _, content = payload.partition(b"\0")
                self._files[name.decode()] = self._files.get(name.decode(), b"") + content
            elif kind == frames.CALL:
                self._seal = payload[: frames.SEAL_BYTES]
                request = marshal.loads(payload[frames.SEAL_BYTES :])
                self._running = self._loop.create_task(self._answer(request))
            elif kind == frames.STOP and self._running and self._running.cancel():
                self._end(frames.STOPPED, b"", reusable=False)

    def send(self, kind, payload=b""):
        """Like a socket, it delivers on a later turn of the event loop."""
        if not self.exit:
            self._loop.call_soon(self._receiver.data_received, frames.encode(kind, payload))

    def die(self, exit_code=137, *, out_of_memory=False):
        if not self.exit:
            self.exit = ContainerExit(exit_code, out_of_memory)
            if self._running:
                self._running.cancel()
            self._loop.call_soon(self._receiver.stream_ended)

    async def drain(self):
        pass

    def mark_in_use(self):
        """Nothing evicts it."""

    async def kill(self):
        await self._engine.ping()
        self.die()

    async def exit_status(self):
        if not (self.exit.exit_code or self.exit.out_of_memory):
            raise EngineError("The in-memory engine dropped the sandbox's stream.")
        return self.exit

    async def remove(self):
        self.die()
        self._engine.containers.pop(self.id, None)

    async def _answer(self, request):
        call, self._files = Call(self, request, self._files), {}
        handler = self._engine.on_load
        if not request["warm_up"]:
            handler = self._engine.handler
            self._engine.calls.append(call)
        try:
            result = handler(call)
            if inspect.isawaitable(result):
                result = await result
            verdict = frames.RETURNED
            body = result if isinstance(result, bytes) else json.dumps(result).encode()
        except ToolFailure as failure:
            verdict = frames.FAILED_FOR_NOW if failure.transient else frames.FAILED
            body = str(failure).encode()
        except Exception as error:
            verdict, body = frames.FAILED, f"{type(error).__name__}: {error}".encode()
        self._end(verdict, body, reusable=request["keep"])

    def _end(self, verdict, body, *, reusable):
        report = frames.REPORT.pack(verdict, 0, reusable, -1, 1000, self._engine.peak_bytes)
        self.send(frames.END, self._seal + report + body)
