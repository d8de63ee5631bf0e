"""A ping can wake a built-in tool before its call. It never runs an author's code."""

import asyncio

import pytest

from tests.sandbox.rig import run
from toolcell_images.guest import frames

pytestmark = pytest.mark.asyncio(loop_scope="module")

NOTES_WAKING = """
woken = []
def handle():
    return {"woken": len(woken)}
handle.wake = lambda: woken.append(True)
"""


async def woken_call(rig, spec, arguments, **options):
    async with rig.sandbox(spec, keep=False) as sandbox:
        await asyncio.sleep(0.15)  # Until its last answer no longer counts.
        await sandbox.ping(wake=True)
        return await run(sandbox, arguments, **options)


async def test_waking_leaves_no_trace_in_the_call(rig):
    code = "import os; print([n for n in dir() if n[0] != '_'], os.listdir(), __file__)"
    call = await woken_call(rig, rig.spec(), {"code": code}, files={"in": b"1"})
    assert (call.outcome, call.stdout, call.stderr) == (
        "OK",
        b"['os'] ['in'] /tmp/work/main.py\n",
        b"",
    )


async def test_an_authors_tool_is_not_woken(rig):
    spec = rig.tool(NOTES_WAKING)
    assert (await woken_call(rig, spec, {})).result == {"woken": 0}
    async with rig.sandbox(spec, keep=False) as sandbox:  # The same code would note it.
        sandbox.container.write(frames.encode(frames.WAKE))
        assert (await run(sandbox, {})).result == {"woken": 1}
