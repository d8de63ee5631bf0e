"""Drives a pool directly, on whichever engine it was opened."""

import asyncio
import dataclasses
import functools
import hashlib
import io
import json
import tarfile
import tempfile
import uuid
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import toolcell_images
from toolcell.v1 import call_pb2, tool_pb2
from toolcell_runtime import images
from toolcell_runtime.core.files import Files
from toolcell_runtime.core.limits import MIB, Limits
from toolcell_runtime.sandbox import Changes, Job, SandboxConfig, Spec, WorkspaceSandbox, open_pool

TOOLS = Path(toolcell_images.__file__).parent / "tools"


@functools.cache
def built_in(name):
    options = tool_pb2.ToolOptions(handler=f"{name}:{name}")
    contract = SimpleNamespace(name=name, folder=TOOLS / name, options=options)
    with tempfile.TemporaryDirectory() as home:
        return images.build([contract], images.ImagesConfig(), Path(home), print)[name]


def bundle(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(text.encode()), 0o755
            archive.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()


@dataclasses.dataclass
class Result:
    outcome: str
    result: object
    error: str
    limit: str
    exit_code: int | None
    transient: bool
    usage: call_pb2.Usage
    stdout: bytes
    stderr: bytes
    files: dict
    sandbox_id: str
    changes: Changes
    executable: set


async def hang_up(port, tunnel):
    tunnel.close()


class Workspace(WorkspaceSandbox):
    """Runs its own tool unless a spec is given."""

    def __init__(self, sandbox):
        self.spec, self.container = sandbox.spec, sandbox.container
        shell = self.spec.tool == "run_shell"
        super().__init__(sandbox, hang_up, cpu_seconds=600, confined=False, side_by_side=shell)

    async def run(self, job, spec=None):
        spec = spec or self.spec
        return await super().run(spec, job, side_by_side=spec.tool == "run_shell")


class Rig:
    """`kind` names the engine and its runtime: runc, fork, gvisor or kubernetes."""

    def __init__(self, pool, kind, store_id, adapt=lambda program: program):
        self.pool, self.kind, self.store_id, self.adapt = pool, kind, store_id, adapt

    def spec(self, tool="run_python", *, limits=None, program=None, **fields):
        fields["built_in"] = not program
        program = self.adapt(dataclasses.replace(built_in(tool), **program or {}))
        return Spec(tool, "1", program, Limits(**limits or {}), **fields)

    def tool(self, source="", *, name="tool", files=None, command=(), program=None, **fields):
        """A spec for `handle` in this source, or for a command among these files."""
        code = bundle({"tool.py": source, **(files or {})})
        changes = {
            "bundle": code,
            "code_digest": hashlib.sha256(code).hexdigest(),
            "handler": "" if command else "tool:handle",
            "command": command,
            **(program or {}),
        }
        return dataclasses.replace(self.spec(program=changes, **fields), tool=name)

    async def python(self, code, *, limits=None, **options):
        return await self.call(self.spec(limits=limits), {"code": code}, **options)

    async def shell(self, command, *, limits=None, **options):
        spec = self.spec("run_shell", limits=limits)
        return await self.call(spec, {"command": command}, **options)

    async def call(self, spec, arguments=None, **options):
        async with self.sandbox(spec, keep=False) as sandbox:
            return await run(sandbox, arguments or {}, **options)

    @asynccontextmanager
    async def sandbox(self, spec=None, *, keep=True):
        """A workspace, unless `keep` is off."""
        sandbox = await self.pool.take(spec or self.spec())
        try:
            yield Workspace(sandbox) if keep else sandbox
        finally:
            self.pool.retire(sandbox)

    def status(self, spec):
        return self.pool.status().tools[spec.tool]


async def run(
    sandbox,
    arguments,
    *,
    files=None,
    max_file_bytes=256 * MIB,
    watch=None,
    parse=json.loads,
    spec=None,
    **fields,
):
    """`arguments` may be just the code for run_python."""
    output = {"stdout": bytearray(), "stderr": bytearray()}
    files_in, files_out = Files(256 * MIB), Files(max_file_bytes)
    for path, content in (files or {}).items():
        files_in.add(path, content)

    def on_output(stream, data):
        output[stream] += data
        if watch:
            watch(data)

    defaults = {
        "time_seconds": 60,
        "output_bytes": 4 * MIB,
        "on_connection": hang_up,
        "cancelled": asyncio.get_running_loop().create_future(),
    }
    job = Job(
        arguments=json.dumps(
            {"code": arguments} if isinstance(arguments, str) else arguments
        ).encode(),
        files_in=files_in,
        files_out=files_out,
        on_output=on_output,
        on_output_cut=on_output,
        **defaults | fields,
    )
    ending = await (sandbox.run(job, spec) if spec else sandbox.run(job))
    returned = {file.path: file.content for file in files_out.describe(content=True)}
    files_in.close()
    files_out.close()
    return Result(
        call_pb2.Outcome.Name(ending.outcome).removeprefix("OUTCOME_"),
        parse(ending.result) if ending.result else None,
        ending.error,
        ending.limit,
        ending.exit_code,
        ending.transient,
        ending.usage,
        bytes(output["stdout"]),
        bytes(output["stderr"]),
        returned,
        sandbox.id,
        ending.changes,
        files_out.executable,
    )


@asynccontextmanager
async def open_rig(home, kind="runc", *, store_id=None, instance_id=None, live=(), **settings):
    store_id = store_id or uuid.uuid4().hex

    async def live_instances():
        return live

    async with open_pool(
        SandboxConfig(**settings),
        home,
        store_id=store_id,
        instance_id=instance_id or uuid.uuid4().hex,
        live_instances=live_instances,
    ) as pool:
        yield Rig(pool, kind, store_id)


async def until(condition, seconds=60):
    async with asyncio.timeout(seconds):
        while not (value := condition()):
            await asyncio.sleep(0.02)
    return value
