"""How cost grows with size, tools, callers, turns, history and load. Each function gives rows."""

import asyncio
import json
import random
import string
import time
from functools import partial
from itertools import product
from typing import NamedTuple

from bench import chart, comparison, interfaces, over_http
from bench import console as console_pages
from bench import egress as broker
from bench import ledger as store
from bench.baselines import ROOT
from bench.interfaces import BUILT_IN, TOOL, blocking, console, echo_ms, execute, write_tools
from bench.over_http import HttpClient
from bench.timing import CODE, Row, check, interleaved, p50, p99, paced, saturate, timed
from tests.actions import token_for
from tests.harness import Site, eventually, serving
from tests.orchestrator.servers.operator_actions import spans
from tests.orchestrator.servers.processes import mcp_over_stdio

SIZES = {"100 B": 100, "100 KB": 100_000, "3 MiB": 3 * 2**20}
GAP = 0.2
"""Seconds between calls, which is about what the pool needs to replace a container."""


def _text(size):
    return "".join(random.Random(size).choices(string.ascii_letters, k=size))


def _median(env, measure, gap=0):
    """The median of a twentieth of the usual number of calls, after one warm-up call."""
    return p50(paced(measure, max(1, env.calls // 20) + 1, gap)[1:])


def _echoing(env, tools, config=""):
    folder = env.folder()
    return env.serving(over_http.config() + write_tools(folder, tools) + config, folder)


def _found_warm(runtime):
    """Returns a function that gives the percentage of calls since now that were warm."""

    def counts():
        tools = runtime.status().tools
        return sum(tool.hits for tool in tools), sum(tool.hits + tool.misses for tool in tools)

    before = counts()

    def since():
        hits, calls = (now - then for now, then in zip(counts(), before, strict=True))
        return 100 * hits / calls

    return since


def sizes(env):
    """Every interface, with arguments and a result that are each of the size."""
    texts = {label: _text(size) for label, size in SIZES.items()}
    with _echoing(env, 1) as runtime:
        with interfaces.every_way(runtime) as ways:
            for name, way in ways.items():
                echo_ms(way, "warm")
                env.settle(runtime)
                for label, text in texts.items():
                    median = _median(env, partial(echo_ms, way, text), GAP)
                    yield Row(f"{name}, {label} each way, p50", median, "ms")
        with console(runtime) as load:
            client = runtime.client()
            for label, text in texts.items():
                done = client.call(TOOL, {"text": text})
                page = partial(load, f"/calls/{done.call_id}", done.call_id)
                yield Row(f"Console, a call of {label}", _median(env, partial(timed, page)), "ms")
            eventually(lambda: spans(client, done.trace_id))
            for name, path, shown in [
                ("a run", f"/runs/{done.trace_id}", TOOL),
                ("runs", "/runs", done.trace_id),
                ("approvals", "/approvals", "Approvals"),
            ]:
                page = partial(load, path, shown)
                yield Row(f"Console, {name}", _median(env, partial(timed, page)), "ms")


def http(env):
    """A small call over HTTP beside its twin over gRPC, in alternating blocks."""
    with _echoing(env, 1) as runtime:
        clients = {"HTTP": HttpClient(runtime), "gRPC": runtime.client()}
        echoes = {
            name: partial(echo_ms, execute(each), _text(100)) for name, each in clients.items()
        }
        for echo in echoes.values():
            echo()
        times = interleaved(echoes, max(1, env.calls // 2), GAP, partial(env.settle, runtime))
        ours, theirs = p50(times["HTTP"]), p50(times["gRPC"])
        target = 1 / over_http.MAX_RATIO
        yield Row("A small call over HTTP, p50", ours, "ms", "gRPC", theirs, target)


def tools(env, counts=(5, 500)):
    for count in counts:
        yield from _with_tools(env, count)


def _with_tools(env, count):
    def counted(listing):
        return lambda: check(str(len(listing())), str(count))

    starting = _echoing(env, count - BUILT_IN)
    began = time.perf_counter()
    with starting as runtime:
        yield Row(f"{count} tools: start", time.perf_counter() - began, "s")
        client = runtime.client()
        with console(runtime) as load, blocking(mcp_over_stdio(runtime)) as session:
            echo = partial(echo_ms, execute(client), _text(100))
            echo()
            env.settle(runtime)
            yield Row(f"{count} tools: Execute, p50", _median(env, echo, GAP), "ms")
            web = HttpClient(runtime)
            echo = partial(echo_ms, execute(web), _text(100))
            yield Row(f"{count} tools: HTTP, p50", _median(env, echo, GAP), "ms")
            for name, work in {
                "ListTools": counted(client.list_tools),
                "GET /v1/tools": counted(web.list_tools),
                "GET /v1/openapi.json": counted(partial(_tool_operations, web)),
                "MCP tools/list": counted(lambda: session("list_tools", cache_mode="bypass").tools),
                "`toolcell tools`": counted(
                    lambda: json.loads(runtime.cli("tools", "--json").stdout)
                ),
                "console, tools": partial(load, "/tools", f"echo_{count - BUILT_IN - 1}"),
            }.items():
                yield Row(f"{count} tools: {name}, p50", _median(env, partial(timed, work)), "ms")


def _tool_operations(web):
    paths = web.get("/v1/openapi.json")["paths"].values()
    return [path for path in paths if path.get("post", {}).get("tags") == ["tools"]]


def skewed(env, count=40):
    """The tool of rank N gets 1/N of the first's calls (Zipf's law). The rarer half are "rare"."""
    yield from skewed_calls(env, count)
    yield from skewed_calls(env, count, HttpClient, ", over HTTP")


def skewed_calls(env, count, connect=Site.client, over="", config=""):
    chance, weights = random.Random(1), [1 / rank for rank in range(1, count + 1)]
    with _echoing(env, count, config) as runtime:
        client = connect(runtime)

        def one():
            [rank] = chance.choices(range(count), weights)
            return rank, echo_ms(execute(client, f"echo_{rank}"), f"for {rank}")

        paced(one, env.calls // 4, GAP)
        warm = _found_warm(runtime)
        times = paced(one, env.calls, GAP)
        load = f"{count} tools, skewed, {1 / GAP:g} calls/s{over}"
        return [
            Row(f"{load}: found a warm container", warm(), "%"),
            Row(f"{load}: all, p50", p50([ms for _, ms in times]), "ms"),
            Row(f"{load}: the commonest, p50", p50([ms for r, ms in times if r == 0]), "ms"),
            Row(f"{load}: a rare tool, p50", p50([ms for r, ms in times if r >= count / 2]), "ms"),
        ]


def callers(env, counts=(1, 200), seconds=10):
    """Each has a token of its own, and makes its next call as soon as it has an answer."""
    names = [f"caller_{number}" for number in range(max(counts))]
    config = "".join(f'callers.{name}.role = "bench"\n' for name in names)
    with _echoing(env, 1, config) as runtime:
        transports = {
            "": [execute(runtime.client(token=token_for(runtime, name))) for name in names],
            ", over HTTP": [execute(HttpClient(runtime, name)) for name in names],
        }
        for count, (over, ways) in product(counts, transports.items()):
            echo_ms(ways[0], "warm")
            times = []

            def call(caller, times=times, ways=ways):
                times.append(echo_ms(ways[caller], names[caller]))

            env.settle(runtime)
            label = f"{count} caller{'s' * (count > 1)}, flat out{over}"
            yield Row(label, saturate(call, count, seconds), "calls/s")
            yield Row(f"{label}, p50", p50(times), "ms")
            yield Row(f"{label}, p99", p99(times), "ms")


def turns(env):
    return [*comparison.loop(env, turns=10, runs=20), *comparison.loop(env, turns=200, runs=2)]


def ledger(env, calls=1_000_000):
    """The large ledger is kept in .cache, since it takes long to build."""
    large = ROOT / ".cache" / f"ledger-{calls}"
    empty = env.folder() / "home"
    large.mkdir(mode=0o700, exist_ok=True)
    asyncio.run(store.build(large, calls))
    yield from _with_ledger(env, "Empty ledger", empty)
    yield from _with_ledger(env, f"{calls:,}-call ledger", large, calls)


def pages(env, calls=1_000_000):
    """The store is made anew each time, since its calls must end today."""
    for kind, times in console_pages.measure(calls, env.folder() / "home").items():
        yield Row(f"Console, {kind}: median of {len(times)} pages", p50(times.values()), "ms")
        yield Row(f"Console, {kind}: slowest", max(times.values()), "ms")


def _with_ledger(env, label, home, calls=0):
    config = over_http.config() + f'[store]\nkeys = "{home / "keys"}"\n'
    began = time.perf_counter()
    with serving(env.folder(), config, home=home) as runtime:
        yield Row(f"{label}: start", time.perf_counter() - began, "s")
        client = runtime.client()

        def call(client=client):
            env.verify(done := client.call("run_python", {"code": CODE}))
            return done

        with console(runtime) as load:
            call()
            env.settle(runtime)
            yield Row(f"{label}: Execute, p50", _median(env, partial(timed, call), GAP), "ms")
            web = partial(timed, partial(call, HttpClient(runtime)))
            yield Row(f"{label}: HTTP, p50", _median(env, web, GAP), "ms")
            page = partial(load, "/calls", call().call_id)
            yield Row(f"{label}: console, calls", _median(env, partial(timed, page)), "ms")
        if calls:
            searches = store.time_pages(runtime, calls).values()
            yield Row(f"{label}: a page, median of {len(searches)} searches", p50(searches), "ms")
            yield Row(f"{label}: a page, slowest search", max(searches), "ms")
    if calls:
        verified = store.measure_verify(runtime)
        yield Row(f"{label}: `toolcell audit verify`", verified["seconds"], "s")
        yield Row(f"{label}: its peak memory", max(verified["peak_mib_by_quarter"]), "MiB")


def egress(env, **counts):
    for route, figures in broker.measure(env.folder(), **counts).items():
        for name, key in [("kept", "added_ms"), ("new", "added_ms_new_connection")]:
            measure = f"Egress by {route}, added on a {name} connection"
            yield Row(measure, figures[key], "ms", target=broker.MAX_ADDED_MS)
        yield Row(f"Egress by {route}, download", figures["mib_per_second"], "MiB/s")


class Step(NamedTuple):
    rate: float
    p50: float
    p99: float
    warm: float


def pool(env, rates=(2, 5, 8, 10, 12, 15), seconds=20, path=ROOT / "docs" / "pool.svg"):
    """Calls arrive on time whether or not earlier ones are done, each rate on a settled pool."""

    steps = []
    for over in ("", ", over HTTP"):
        with env.serving(over_http.config()) as runtime:
            connect = HttpClient(runtime).concurrent if over else runtime.async_client
            # The pool is sized by recent demand, so create some first.
            asyncio.run(offer(env, connect, rates[-1], round(rates[-1])))
            for rate in rates:
                env.settle(runtime)
                warm = _found_warm(runtime)
                times = asyncio.run(offer(env, connect, rate, round(rate * seconds)))
                steps.append(step := Step(rate, p50(times), p99(times), warm()))
                label = f"{rate} calls/s offered for {seconds} s{over}"
                yield Row(f"{label}: found a warm container", step.warm, "%")
                yield Row(f"{label}: p50", step.p50, "ms")
                yield Row(f"{label}: p99", step.p99, "ms")
    over_grpc = steps[: len(rates)]
    dry = next((step.rate for step in over_grpc if step.warm < 95), None)
    path.write_text(chart.draw(over_grpc, dry))
    if dry:
        yield Row("The least rate at which over 5% of calls find the pool dry", dry, "calls/s")


async def offer(env, connect, rate, count):
    async def call(due):
        await asyncio.sleep(due - time.monotonic())
        began = time.monotonic()
        env.verify(await client.call("run_python", {"code": CODE}))
        return (time.monotonic() - began) * 1000

    async with connect() as client:
        await client.list_tools()
        start = time.monotonic()
        return await asyncio.gather(*(call(start + number / rate) for number in range(count)))


ROWS = [sizes, http, tools, skewed, callers, turns, ledger, pages, egress, pool]
