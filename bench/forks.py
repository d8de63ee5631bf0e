"""The fork engine beside bubblewrap and `docker run`. Each function gives rows of the table."""

import asyncio
import subprocess
from contextlib import contextmanager

from bench import scaling
from bench.baselines import docker_run
from bench.comparison import CALLERS
from bench.environment import image_of
from bench.timing import CODE, Row, check, interleaved, p50, p99, paced, saturate, timed
from toolcell_runtime.images.docker_host import connect

ENGINE = '[sandbox]\nengine = "fork"\n'
PANDAS = "import pandas; print(pandas.Series([6, 7]).prod())"


@contextmanager
def bubblewrap(env, image):
    """Gives a function that runs code on the image's files, with no limits and no record."""
    root = env.folder()
    with connect() as engine:
        container = engine.create_container(image, "true")
        try:
            unpack = ["tar", "-x", "--exclude=dev/*", "-C", root]
            subprocess.run(unpack, input=b"".join(engine.export(container)), check=True)
        finally:
            engine.remove_container(container)
    mounts = ["--ro-bind", root, "/", "--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
    command = ["bwrap", "--unshare-all", "--die-with-parent", *mounts, "python3", "-c"]
    variables = {"PATH": "/usr/local/bin:/usr/bin:/bin", "OPENBLAS_NUM_THREADS": "1"}
    yield lambda code: check(subprocess.check_output([*command, code], env=variables, text=True))


def _seconds(env):
    """How long each rate is measured for: 10 s with the default number of calls."""
    return env.calls / 20


def _rates(env, runtime, tool, code):
    """Calls a second, each with the pool emptied first, in two alternating rounds."""
    client, image, seconds = runtime.client(), image_of(runtime, tool), _seconds(env)

    def call(_):
        env.verify(done := client.call(tool, {"code": code}))
        assert done.usage.engine == "fork"

    def ours():
        saturate(call, CALLERS, seconds / 5)
        return saturate(call, CALLERS, seconds)

    with bubblewrap(env, image) as wrapped:
        measures = {
            "ours": ours,
            "bubblewrap": lambda: saturate(lambda _: wrapped(code), CALLERS, seconds),
            "docker run": lambda: saturate(lambda _: docker_run(image, code), CALLERS, seconds),
        }
        rates = interleaved(measures, 2, 0, lambda: env.settle(runtime), block=1)
    return {name: p50(values) for name, values in rates.items()}


def forks(env):
    with env.serving(ENGINE) as runtime:
        rates = _rates(env, runtime, "run_python", CODE)
        for rival, target in [("bubblewrap", 2), ("docker run", 15)]:
            measure = "Sustained fresh calls, fork engine"
            yield Row(measure, rates["ours"], "calls/s", rival, rates[rival], target)
        client, rate = runtime.client(), 0.8 * rates["ours"]

        def one():
            return timed(lambda: env.verify(client.call("run_python", {"code": CODE})))

        idle = p50(paced(one, env.calls // 2, 0.1))
        count = round(rate * _seconds(env))
        loaded = asyncio.run(scaling.offer(env, runtime.async_client, rate, count))
    yield Row("Fork engine, idle, p50", idle, "ms")
    yield Row("Fork engine at 80% of that rate, p50", p50(loaded), "ms")
    yield Row("Fork engine at 80% of that rate, p99", p99(loaded), "ms", "its idle p50", idle, 0.1)


def forks_pandas(env):
    with env.serving(ENGINE + "[images]\ndata = true\n") as runtime:
        rates = _rates(env, runtime, "run_python_data", PANDAS)
    for rival, target in [("bubblewrap", 15), ("docker run", None)]:
        measure = "Sustained fresh calls importing pandas, fork engine"
        yield Row(measure, rates["ours"], "calls/s", rival, rates[rival], target)


def forks_skewed(env, count=40):
    *_, commonest, rare = scaling.skewed_calls(env, count, config=ENGINE, over=", fork engine")
    return [Row(rare.measure, rare.ours, "ms", "the commonest", commonest.ours, 1 / 3)]


ROWS = [forks, forks_pandas, forks_skewed]
