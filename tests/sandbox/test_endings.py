"""Each limit has an outcome and a name, beside a twin that stays under it. Runs on every engine."""

import pytest

from tests.sandbox.rig import run
from toolcell_images.guest import frames

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest.mark.parametrize("prelude", ["", "trap '' TERM INT;"])
async def test_sleep_30_ends_at_a_limit_of_2_seconds(rig, prelude):
    assert (await rig.shell(f"{prelude} sleep 0.1")).outcome == "OK"
    async with rig.sandbox(rig.spec("run_shell"), keep=False) as shell:
        call = await run(shell, {"command": f"{prelude} echo kept; sleep 30"}, time_seconds=2)
        assert not shell.alive
    assert (call.outcome, call.limit, call.stdout) == ("TIMEOUT", "time_seconds", b"kept\n")
    assert "2 s" in call.error
    assert 2 <= call.usage.wall_seconds < 4


async def test_cpu_time_counts_every_process_of_the_call(rig):
    limits = {"cpu_seconds": 1}
    assert (await rig.python("import time; time.sleep(1.1)", limits=limits)).outcome == "OK"
    call = await rig.python("import os\nif os.fork(): os.wait()\nwhile True: pass", limits=limits)
    assert (call.outcome, call.limit) == ("TIMEOUT", "cpu_seconds")
    assert 1 <= call.usage.cpu_seconds < 5


@pytest.mark.parametrize(
    "hog",
    [
        "x = b'x' * 2**28",
        "import multiprocessing\nmultiprocessing.Pool(1).apply(eval, ['len(b\"x\" * 2**28)'])",
    ],
    ids=["itself", "a child that it waits for"],
)
@pytest.mark.parametrize("keep", [False, True], ids=["fresh", "workspace"])
async def test_memory_past_the_limit_is_out_of_memory(rig, hog, keep):
    # Under gVisor, memory is sampled ten times a second.
    seconds = 1 if rig.kind == "gvisor" else 0.25
    holding = f"import time; x = b'x' * 2**25; time.sleep({seconds})"
    twin = await rig.python(holding, limits={"memory_mib": 128})
    assert twin.outcome == "OK"
    assert twin.usage.peak_memory_bytes > 2**25
    async with rig.sandbox(rig.spec(limits={"memory_mib": 128}), keep=keep) as sandbox:
        call = await run(sandbox, f"import time; print('kept'); time.sleep(0.1)\n{hog}")
    assert (call.outcome, call.limit, call.stdout) == ("OUT_OF_MEMORY", "memory_mib", b"kept\n")
    assert "128 MiB" in call.error


async def test_a_kill_is_not_mistaken_for_memory(rig):
    call = await rig.python("import os; os.kill(os.getpid(), 9)")
    assert (call.outcome, call.limit, call.exit_code) == ("TOOL_ERROR", "", 137)


CLAIMS = [
    "raise ToolError('java.lang.OutOfMemoryError: bank is down')",
    "raise MemoryError('bank is down')",
    "raise TimeoutError('bank is down')",
    "raise OSError(28, 'bank is down: No space left on device')",
    "raise BlockingIOError(11, 'bank is down: Resource temporarily unavailable, cannot fork')",
]


async def test_what_a_tool_says_names_no_limit(rig):
    source = "import os, sys\nfrom toolcell_tool import ToolError\ndef handle(code): exec(code)"
    async with rig.sandbox(rig.tool(source)) as sandbox:
        for claim in CLAIMS:
            call = await run(sandbox, claim)
            assert (claim, call.outcome, call.limit) == (claim, "TOOL_ERROR", "")
            assert "bank is down" in call.error
            assert "limit" not in call.error
        for status in (124, 137, 152, 153):
            call = await run(sandbox, f"print('MemoryError', file=sys.stderr); sys.exit({status})")
            assert (call.outcome, call.limit, call.exit_code) == ("TOOL_ERROR", "", status)
        call = await run(sandbox, f"os.write(201, bytes([{frames.LARGE_RESULT}, 0, 0, 0, 1, 0]))")
        assert (call.outcome, call.limit) == ("TOOL_ERROR", "")


async def test_a_full_disk_is_seen_although_the_tool_cleans_up_and_says_nothing(rig):
    code = "head -c {} /dev/zero > f 2> /dev/null; sleep 1; rm f; exit 1"
    for size, limit in (("5M", "scratch_mib"), ("3M", "")):
        assert (await rig.shell(code.format(size), limits={"scratch_mib": 4})).limit == limit


async def test_processes_past_the_limit_are_refused(rig):
    code = "import subprocess\nfor n in range({}): subprocess.Popen(['sleep', '30']); print(n)"
    twin = await rig.python(code.format(8), limits={"processes": 12})
    assert (twin.outcome, twin.limit) == ("OK", "")
    call = await rig.python(code.format(50), limits={"processes": 12})
    assert (call.outcome, call.limit) == ("TOOL_ERROR", "processes")
    assert "12 processes" in call.error
    assert len(call.stdout.split()) <= 12


async def test_scratch_space_is_one_limit_for_all_that_is_writable(rig):
    code = "for path in {}: open(path, 'wb').write(bytes(3 * 2**20))"
    async with rig.sandbox(rig.spec(limits={"scratch_mib": 4})) as sandbox:
        assert (await run(sandbox, code.format(["/tmp/a"]))).outcome == "OK"
        call = await run(sandbox, code.format(["b"]))
        assert (call.outcome, call.limit) == ("TOOL_ERROR", "scratch_mib")
        assert "4 MiB" in call.error
        call = await run(sandbox, "print('ran')", files={"c": bytes(2**20)})
        assert (call.outcome, call.limit, call.stdout) == ("TOOL_ERROR", "scratch_mib", b"")
        assert (await run(sandbox, "import os; os.remove('/tmp/a')")).outcome == "OK"
        call = await run(sandbox, "open('/dev/shm/d', 'wb').write(bytes(5 * 2**20))")
        assert (call.outcome, call.limit) == ("TOOL_ERROR", "scratch_mib")


@pytest.mark.parametrize("writes", [1, 2000])
async def test_the_output_cap_is_the_same_in_one_write_and_in_many(rig, writes):
    code = f"import os\nfor _ in range({writes}): os.write(1, b'x' * {20_000 // writes})"
    twin = await rig.python(code, output_bytes=20_000)
    call = await rig.python(code, output_bytes=19_999)
    assert (twin.outcome, twin.stdout) == ("OK", b"x" * 20_000)
    assert (call.outcome, call.limit, call.stdout) == (
        "OUTPUT_LIMIT",
        "output_bytes",
        b"x" * 19_999,
    )


async def test_endless_output_is_cut_at_the_cap(rig):
    call = await rig.shell("yes >&2 & yes", output_bytes=2**20)
    assert (call.outcome, len(call.stdout + call.stderr)) == ("OUTPUT_LIMIT", 2**20)


async def test_output_is_exact_bytes_on_two_streams(rig):
    call = await rig.python(
        "import os, time\n"
        "os.write(1, b'a' * 8191 + b'\\xe2'); time.sleep(0.05); os.write(1, b'\\x82\\xac')\n"
        "for fd in 1, 2: os.write(fd, b'\\x96\\xff\\x00')"
    )
    assert call.stdout == b"a" * 8191 + "€".encode() + b"\x96\xff\x00"
    assert call.stderr == b"\x96\xff\x00"
