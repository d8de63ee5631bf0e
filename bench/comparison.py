"""Toolcell beside `docker run` and the peers. Each function gives rows of the table."""

import asyncio
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil

import toolcell
from bench import bare_loop
from bench.baselines import ROOT, docker_run
from bench.environment import image_of
from bench.timing import CODE, Row, check, interleaved, p50, p99, paced, saturate, timed
from toolcell_runtime.images.docker_host import connect

GAP = 0.4
CALLERS = 8
SECONDS = 15


def fresh(env):
    """A warm call against `docker run`, with no peer to install."""
    return _fresh_rows(_latencies(env, {}))


def latency(env):
    workspace = env.client.open_workspace()
    arguments = json.dumps({"code": CODE})

    def in_workspace():
        check(env.client.call("run_python", arguments, workspace=workspace).stdout.decode())

    def command():
        check(env.runtime.cli("call", "run_python", arguments).stdout)

    env.peer("autogen")
    times = _latencies(
        env,
        {
            "autogen": lambda: env.peer("autogen"),
            "workspace": lambda: timed(in_workspace),
            "command": lambda: timed(command),
        },
    )
    env.client.close_workspace(workspace)
    median = {name: p50(values) for name, values in times.items()}
    return [
        *_fresh_rows(times),
        Row("Fresh-container call, p50", median["ours"], "ms", "AutoGen", median["autogen"], 15),
        Row("Workspace call, p50", median["workspace"], "ms", "AutoGen", median["autogen"], 30),
        Row("`toolcell call`, p50", median["command"], "ms", "docker run", median["docker"], 1),
    ]


def _latencies(env, others):
    env.fresh_call()
    measures = {
        "ours": lambda: timed(env.fresh_call),
        "docker": lambda: timed(lambda: docker_run(env.image)),
    }
    return interleaved(measures | others, env.calls, GAP, env.settle)


def _fresh_rows(times):
    ours, docker = times["ours"], times["docker"]
    return [
        Row("Fresh-container call, p50", p50(ours), "ms", "docker run", p50(docker), 60),
        Row("Fresh-container call, p99", p99(ours), "ms", "docker run", p99(docker), 30),
    ]


def burst(env):
    async def open_client():
        return env.runtime.async_client()

    async def calls():
        each = (client.call("run_python", {"code": CODE}) for _ in range(CALLERS))
        for call in await asyncio.gather(*each):
            env.verify(call)

    with asyncio.Runner() as runner, ThreadPoolExecutor(CALLERS) as threads:
        client, loop = runner.run(open_client()), runner.get_loop()
        runner.run(calls())
        measures = {
            "ours": lambda: timed(lambda: loop.run_until_complete(calls())),
            "docker": lambda: timed(lambda: list(threads.map(docker_run, [env.image] * CALLERS))),
        }
        times = interleaved(measures, env.calls // CALLERS, 2, env.settle, block=5)
        runner.run(client.close())
    return [
        Row("Burst of 8, p50", p50(times["ours"]), "ms", "docker run", p50(times["docker"]), 50)
    ]


def sustained(env):
    def ours():
        # Empty the pool first, and count the teardown of every container that a call used.
        used = set()

        def call(_):
            env.verify(done := env.client.call("run_python", {"code": CODE}))
            used.add(done.sandbox_id)

        def torn_down():
            with connect() as engine:
                while used.intersection(c["Id"] for c in engine.containers(all=True, quiet=True)):
                    time.sleep(0.05)

        saturate(call, CALLERS, 3)
        return saturate(call, CALLERS, SECONDS, torn_down)

    rates = _rates(
        env,
        ours=ours,
        docker=lambda: saturate(lambda _: docker_run(env.image), CALLERS, SECONDS),
        peer=lambda: env.peer("llm_sandbox_fresh", CALLERS, SECONDS),
    )
    return [
        Row("Sustained fresh calls", rates["ours"], "calls/s", "docker run", rates["docker"], 2),
        Row("Sustained fresh calls", rates["ours"], "calls/s", "llm-sandbox", rates["peer"], 3.5),
    ]


def workspaces(env):
    held = [env.client.open_workspace() for _ in range(CALLERS)]

    def call(caller):
        done = env.client.call("run_python", {"code": CODE}, workspace=held[caller])
        check(done.stdout.decode())

    rates = _rates(
        env,
        ours=lambda: saturate(call, CALLERS, SECONDS / 2),
        peer=lambda: env.peer("llm_sandbox_reused", CALLERS, SECONDS / 2),
    )
    for workspace in held:
        env.client.close_workspace(workspace)
    measure = "Workspace calls, 8 callers"
    return [Row(measure, rates["ours"], "calls/s", "llm-sandbox", rates["peer"], 100)]


def _rates(env, **measures):
    rates = interleaved(measures, 2, 0, env.settle, block=1)
    return {name: p50(values) for name, values in rates.items()}


def pandas(env):
    code = "import pandas; print(pandas.Series([6, 7]).prod())"
    with env.serving("[images]\ndata = true\n") as runtime:
        client, image = runtime.client(), image_of(runtime, "run_python_data")

        def ours():
            env.verify(client.call("run_python_data", {"code": code}))

        for _ in range(10):
            ours()
        measures = {
            "ours": lambda: timed(ours),
            "docker": lambda: timed(lambda: docker_run(image, code)),
        }
        # Warming one can take longer than the gap, and then only a short run finds the pool warm.
        times = interleaved(measures, env.calls // 5, GAP, lambda: env.settle(runtime), block=5)
        env.settle(runtime)
        unbroken = paced(measures["ours"], env.calls // 5, GAP)
    warm, docker = p50(times["ours"]), p50(times["docker"])
    return [
        Row("pandas call, runs of 5, p50", warm, "ms", "docker run", docker, 50),
        Row("pandas call, unbroken run, p50", p50(unbroken), "ms", "docker run", docker, 50),
    ]


@contextmanager
def scripted_model(turns):
    command = [sys.executable, "-m", "tests.orchestrator.scripted", str(turns)]
    with subprocess.Popen(
        command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as model:
        yield model.stdout.readline().strip() + "/v1"


def loop(env, turns=10, runs=40):
    """Each framework has a tool that answers at once, and is set against its own bare SDK."""
    from openai import AsyncOpenAI

    from toolcell_orchestrator import AsyncAgent

    answer = env.client.call("calculate", {"expression": "1"})

    class InstantTools(toolcell.AsyncClient):
        async def call(self, *_, **__):
            return answer

        async def warm(self, _):
            pass

    async def set_up():
        client = InstantTools(env.runtime.address)
        settings = {"tools": ["calculate"], "max_turns": turns + 5, "stream": False}
        return AsyncAgent("openai-chat:scripted", client=client, base_url=url, **settings)

    async def ours():
        return (await agent.run(bare_loop.PROMPT)).text

    with scripted_model(turns) as url, asyncio.Runner() as runner:
        agent, sdk = runner.run(set_up()), AsyncOpenAI(base_url=url, api_key="unused")

        def here(run):
            until_done = runner.get_loop().run_until_complete
            return lambda: timed(lambda: check(until_done(run()), f"Did {turns}."))

        def there(name):
            return lambda: env.peer("agent_run", name, url, turns)

        measures = {"ours": here(ours), "our bare": here(lambda: bare_loop.run(sdk))}
        measures |= {name: there(name) for name in ("bare", "openai-agents", "pydantic-ai")}
        env.settle()
        times = interleaved(measures, runs + 1, 0, lambda: None, block=1)
        for opened in (agent.client, agent, sdk):
            runner.run(opened.close())
    turn = {name: p50(values[1:]) / (turns + 1) for name, values in times.items()}
    best = min(("openai-agents", "pydantic-ai"), key=turn.get)
    return [
        Row(f"A turn of {turns} on the bare SDK", turn["our bare"], "ms"),
        Row(f"A turn of {turns}, whole", turn["ours"], "ms", best, turn[best]),
        Row(
            f"A turn of {turns}, above the bare SDK",
            turn["ours"] - turn["our bare"],
            "ms",
            best,
            turn[best] - turn["bare"],
            2,
        ),
    ]


def idle(env, seconds=20):
    with env.serving() as runtime:
        runtime.client().call("run_python", {"code": CODE})
        env.settle(runtime)
        time.sleep(3)
        process = psutil.Process(runtime.process.pid)
        process.cpu_percent()
        time.sleep(seconds)
        return [
            Row("Idle runtime, CPU", process.cpu_percent(), "% of a core", target=1),
            Row("Idle runtime, resident", process.memory_info().rss / 2**20, "MiB", target=150),
        ]
