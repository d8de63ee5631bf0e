"""Joins `--calls` records from two tools: as direct calls, as a script, and in a peer."""

import subprocess
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from bench.baselines import ROOT
from bench.timing import Row, check, interleaved, p50, timed
from tests.installs import python_environment
from tests.orchestrator.join import job
from tests.orchestrator.scripted import ScriptedModel
from toolcell_orchestrator import Agent
from toolcell_orchestrator.models.repair import MAX_CALLS_PER_TURN

_DIRECT = f"direct calls, {MAX_CALLS_PER_TURN} a turn"
_SCRIPT, _PEER = "script", "pydantic-ai-harness"
# It pins another pydantic-ai than bench/requirements.txt does, so it has its own environment.
_PEER_PACKAGES = (
    "pydantic-ai-harness[code-mode]==0.81.0",
    "pydantic-ai-slim[openai]",
    "openai==3.77.0",
)


def code_mode(env):
    for engine in ("fork", "docker"):
        for row in _join(env, engine):
            yield replace(row, measure=f"{row.measure} ({engine})")


def _join(env, engine):
    """The model answers at once, so the times leave out what a real one spends on each token."""
    requests = {}
    with (
        env.serving(job.CONFIG + f'[sandbox]\nengine = "{engine}"') as runtime,
        ScriptedModel() as model,
        _peer(env, model.url) as peer,
    ):

        def ours(**settings):
            settings |= {"base_url": model.url, "tools": job.TOOLS, "stream": False}
            agent = env.enter_context(
                Agent("openai-chat:scripted", address=runtime.address, **settings)
            )
            return lambda: timed(lambda: check(agent.run(job.QUESTION).text, job.answer(env.calls)))

        def played(name, script, run):
            model.play(script)
            time = run()
            requests[name] = model.requests
            return time

        ways = {
            _DIRECT: (job.direct_model(env.calls, MAX_CALLS_PER_TURN), ours()),
            _SCRIPT: (job.script_model(job.for_count(job.SCRIPT, env.calls)), ours(code_mode=True)),
            _PEER: (
                job.script_model(job.for_count(job.PEER_SCRIPT, env.calls), "run_code", "output"),
                peer,
            ),
        }
        measures = {name: partial(played, name, *way) for name, way in ways.items()}
        measures |= _inner_and_outer_calls(runtime, max(1, env.calls // 4))
        runs = max(1, env.calls // 100)
        times = interleaved(measures, runs + 1, 0, lambda: env.settle(runtime), block=1)
    time = {name: p50(values[1:]) for name, values in times.items()}
    turns = {name: len(sent) for name, sent in requests.items()}
    tokens = {name: sum(request.tokens for request in sent) for name, sent in requests.items()}
    rows = []
    for rival in (_DIRECT, _PEER):
        target = None if rival == _PEER else 20
        rows += [
            Row("Join in a script, turns", turns[_SCRIPT], "turns", rival, turns[rival]),
            Row("Join in a script, sent", tokens[_SCRIPT], "tokens", rival, tokens[rival], target),
            Row("Join in a script, time", time[_SCRIPT], "ms", rival, time[rival]),
        ]
    return [*rows, Row("A call from a script", time["inner"], "ms", "a client's", time["outer"], 1)]


@contextmanager
def _peer(env, url):
    """Gives a function that has the peer do the job, and returns how long that took."""
    python = python_environment(env.folder() / "peer", *_PEER_PACKAGES)
    command = [python, "-m", "bench.code_mode_peer", url, job.QUESTION, job.answer(env.calls)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as worker:

        def run():
            print(file=worker.stdin, flush=True)
            return float(worker.stdout.readline())

        yield run


def _inner_and_outer_calls(runtime, count):
    """The time for each of some calls in a row, made by a script and by a client."""
    client = runtime.client()
    code = f"""
import time
began = time.perf_counter()
for _ in range({count}):
    assert tools.get_customer(id="C-1")["id"] == "C-1"
print((time.perf_counter() - began) * 1000)
"""

    def outer():
        for _ in range(count):
            check(client.call("get_customer", {"id": "C-1"}).result["id"], "C-1")

    return {
        "inner": lambda: float(client.call("run_script", {"code": code}).stdout) / count,
        "outer": lambda: timed(outer) / count,
    }
