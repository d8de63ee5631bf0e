"""`make soak`: good and hostile calls, cancellations, and kills of a runtime and of the engine.

Two runtimes share a store and a private engine. One is killed again and again. The other lives
throughout, so that its memory and descriptors can be watched.
"""

import asyncio
import contextlib
import json
import random
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

import click
import psutil

import toolcell
from tests.engines import private_engine
from tests.harness import Site, eventually, serving
from toolcell_runtime.sandbox.engines.fork.privileges import HELPER_LABEL

# Code, and the outcomes that it may have while the engine is well.
HOSTILE = [
    ("while True: pass", {"TIMEOUT"}),
    ("import signal, time; signal.signal(15, signal.SIG_IGN); time.sleep(30)", {"TIMEOUT"}),
    ("x = b'1' * (200 << 20)", {"OUT_OF_MEMORY", "TIMEOUT"}),
    ("while True: print('x' * 65536)", {"OUTPUT_LIMIT", "TIMEOUT"}),
    ("import os\nwhile True: os.fork()", {"TOOL_ERROR", "OUT_OF_MEMORY", "TIMEOUT"}),
    ("f = open('f', 'wb')\nwhile True: f.write(bytes(1 << 20))", {"TOOL_ERROR", "TIMEOUT"}),
    ("import os; os.kill(os.getpid(), 9)", {"TOOL_ERROR"}),
    ("import os\nfor fd in range(3, 20):\n try: os.write(fd, os.urandom(99))\n except OSError: 0",
     {"OK", "TOOL_ERROR", "OUTPUT_LIMIT", "INVALID_RESULT", "TIMEOUT"}),
]  # fmt: skip
CONFIG = """
[store]
url = "sqlite:///{store}"
lease_seconds = 10
[sandbox]
engine = "{engine}"
warm = 4
[limits]
memory_mib = 96
scratch_mib = 16
processes = 32
output_bytes = 262144
cpus = 0.5
"""
MEMORY_GROWTH_MIB = 12
DESCRIPTOR_GROWTH = 8


class Soak:
    def __init__(self, engine, sites, seconds):
        self.engine, self.sites = engine, sites
        self.ends_at = time.monotonic() + seconds
        self.answered = {}
        self.tally = Counter()
        self.faults = []
        self.memory = []
        self.upset_until = 0.0

    async def run(self):
        callers = [self.caller(site, seed) for seed, site in enumerate(self.sites * 3)]
        await asyncio.gather(*callers, self.wreck(), self.watch())

    async def caller(self, site, seed):
        rng = random.Random(seed)
        kinds = [self.good] * 6 + [self.hostile] * 2 + [self.cancelled, self.hung_up, self.kept]
        async with site.async_client() as client:
            while time.monotonic() < self.ends_at:
                try:
                    await asyncio.wait_for(rng.choice(kinds)(client, rng), 120)
                except toolcell.RpcError as error:
                    self.tally[f"error {error.reason}"] += 1
                    if time.monotonic() > self.upset_until:
                        self.faults.append(f"{error.reason} with nothing killed: {error}")
                    await asyncio.sleep(0.5)

    def note(self, call, allowed):
        self.answered[call.call_id] = call.outcome
        self.tally[str(call.outcome)] += 1
        killed = time.monotonic() < self.upset_until
        if call.outcome not in allowed and not (
            killed and (call.outcome == "UNKNOWN" or call.limit == "workspace")
        ):
            self.faults.append(f"{call.outcome}, not {allowed}: {call.error}")
        return call.outcome == "OK"

    async def good(self, client, rng):
        data = rng.randbytes(rng.choice([0, 100, 200_000]))
        request_id = rng.choice([None, rng.randbytes(8).hex()])
        arguments = {"command": "cp in out"}
        call = await client.call("run_shell", arguments, files={"in": data}, request_id=request_id)
        if self.note(call, {"OK"}) and call.files != {"out": data}:
            self.faults.append(f"call {call.call_id} gave a wrong file")

    async def hostile(self, client, rng):
        code, allowed = rng.choice(HOSTILE)
        timeout = 1 if "TIMEOUT" in allowed else None
        self.note(await client.call("run_python", {"code": code}, timeout=timeout), allowed)

    async def cancelled(self, client, rng):
        async for event in client.stream("run_shell", {"command": "sleep 20"}):
            if isinstance(event, toolcell.Started):
                await asyncio.sleep(rng.random())
                await client.cancel_call(event.call_id)
        self.note(event, {"CANCELLED"})

    async def hung_up(self, client, rng):
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(client.call("run_shell", {"command": "sleep 20"}), rng.random())
        self.tally["hung up"] += 1

    async def kept(self, client, _):
        workspace = await client.open_workspace()
        try:
            for code in ["n = 0"] + ["n += 1"] * 30 + ["assert n == 30"]:
                call = await client.call("run_python", {"code": code}, workspace=workspace)
                if not self.note(call, {"OK"}):
                    break
        finally:
            await client.close_workspace(workspace)

    async def wreck(self):
        def kill_runtime():
            self.sites[1].process.kill()
            self.sites[1].process.wait()
            self.sites[1].start()

        def kill_engine():
            self.engine.restart()

        def stall_engine():
            with self.engine.stalled():
                time.sleep(8)

        while True:
            for act in (kill_runtime, kill_engine, kill_runtime, stall_engine):
                await asyncio.sleep(min(35, self.ends_at - time.monotonic()))
                if time.monotonic() > self.ends_at - 1:
                    return
                self.upset_until = float("inf")
                await asyncio.to_thread(act)
                self.upset_until = time.monotonic() + 15
                self.tally[act.__name__] += 1

    async def watch(self):
        survivor = psutil.Process(self.sites[0].process.pid)
        while time.monotonic() < self.ends_at:
            self.memory.append(survivor.memory_info().rss / 2**20)
            await asyncio.sleep(1)


def at_rest(engine, sites):
    """Wait until the engine holds the pools' warm sandboxes and no other."""

    def sandboxes():
        """A container is one, but a helper holds as many as it has cgroups with a number."""
        patterns = ("pids/*/*{}*/[0-9]*", "*/*{}*/[0-9]*")  # On cgroup v1, and on v2.
        cgroups = Path("/sys/fs/cgroup")
        return sum(
            sum(len(list(cgroups.glob(pattern.format(each["Id"])))) for pattern in patterns)
            if HELPER_LABEL in each["Labels"]
            else 1
            for each in engine.containers()
        )

    def only_pools():
        tools = [tool for site in sites for tool in site.status().tools]
        idle = not any(tool.busy or tool.starting for tool in tools)
        return idle and sandboxes() == sum(tool.warm for tool in tools)

    eventually(only_pools, timeout=180, interval=0.5)
    return psutil.Process(sites[0].process.pid).num_fds()


@click.command()
@click.option("--seconds", default=600)
@click.option("--engine", "kind", default="docker", type=click.Choice(["docker", "fork"]))
def main(seconds, kind):
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        built = json.loads(Site(folder / "build").cli("build", "--json").stdout)
        engine = stack.enter_context(private_engine(built["images"]["run_python"]))
        config = CONFIG.format(store=folder / "shared.db", engine=kind)
        with (
            serving(folder / "survivor", config, engine.env) as survivor,
            serving(folder / "victim", config, engine.env) as victim,
        ):
            sites = [survivor, victim]
            # Threads, and their connections to the engine and the store, are made on demand.
            asyncio.run(Soak(engine, sites, 20).run())
            descriptors = at_rest(engine, sites)
            asyncio.run((soak := Soak(engine, sites, seconds)).run())
            grown = at_rest(engine, sites) - descriptors
            client = survivor.client()
            missing = [
                call_id
                for call_id, outcome in soak.answered.items()
                if client.get_call(call_id).outcome != outcome
            ]
            verified = survivor.cli("audit", "verify")
            crashes = [line for s in sites for line in s.log().splitlines() if "Traceback" in line]
        leaked = engine.containers()

    quarter = len(soak.memory) // 4
    early = statistics.median(soak.memory[quarter : 2 * quarter])
    late = statistics.median(soak.memory[-quarter:])
    print(dict(sorted(soak.tally.items())))
    checks = {
        f"{len(soak.answered)} answered calls, {len(missing)} not in the ledger": not missing,
        f"{len(soak.faults)} wrong answers {soak.faults[:5]}": not soak.faults,
        f"{len(crashes)} tracebacks in the runtimes' logs {crashes[:3]}": not crashes,
        f"{len(leaked)} leaked containers": not leaked,
        f"memory {early:.1f} MiB in the second quarter, {late:.1f} in the last": (
            late - early < MEMORY_GROWTH_MIB
        ),
        f"descriptors at rest {descriptors}, then {grown:+}": grown <= DESCRIPTOR_GROWTH,
        f"audit verify exits {verified.returncode}": verified.returncode == 0,
    }
    for text, held in checks.items():
        print("ok    " if held else "FAILED", text)
    raise SystemExit(not all(checks.values()))


if __name__ == "__main__":
    main()
