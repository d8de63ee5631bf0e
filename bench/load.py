"""What many large calls cost the runtime in memory, and another caller in waiting."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil

import toolcell
from bench import over_http
from bench.interfaces import TOOL, write_tools
from bench.over_http import HttpClient
from bench.timing import Row, check, timed
from tests.actions import token_for

MIB = 2**20
CALLERS = 50
_MAX_MIB = 600
_RULE = """
[[rules]]
name = "no-empty-text"
tools = ["echo_0"]
when = "size(args.numbers) == 1"
effect = "deny"
"""


def _files_in(runtime):
    client, data = runtime.client(), os.urandom(15 * MIB)

    def call():
        done = client.call("run_shell", {"command": "wc -c <in.bin"}, files={"in.bin": data})
        check(done.stdout.decode(), str(len(data)))

    return call


def _files_out(runtime):
    client = runtime.client()

    def call():
        done = client.call("run_shell", {"command": "head -c 15M /dev/urandom >out; seq 500000"})
        check(str(len(done.files["out"])), str(15 * MIB))

    return call


def _echo(send):
    text = os.urandom(7 * MIB // 2).hex()
    return lambda: check(str(send({"text": text}).result["text"] == text), "True")


def _arguments(runtime):
    client = runtime.client()
    return _echo(lambda arguments: client.call(TOOL, arguments))


def _streamed_arguments(runtime):
    client = runtime.client()
    return _echo(lambda arguments: list(client.stream(TOOL, arguments))[-1])


def _http_arguments(runtime):
    token = token_for(runtime, "web")
    return _echo(lambda arguments: HttpClient(runtime, token=token).call(TOOL, arguments))


_LOADS = {
    "a 15 MiB file in": _files_in,
    "a 15 MiB file and 3 MiB of output back": _files_out,
    "7 MiB of arguments and of result": _arguments,
    "the same, streamed": _streamed_arguments,
    "the same, over HTTP": _http_arguments,
}


@contextmanager
def _watching(runtime, probe, gap=0.01):
    """Gives the runtime's peak memory with its workers, and the longest that `probe` took."""
    seen, stop, process = (
        {"MiB": 0, "ms": 0},
        threading.Event(),
        psutil.Process(runtime.process.pid),
    )

    def memory():
        while not stop.wait(0.02):
            family = [process, *process.children(recursive=True)]
            seen["MiB"] = max(seen["MiB"], sum(map(_resident, family)) / MIB)

    def waits():
        while not stop.wait(gap):
            seen["ms"] = max(seen["ms"], timed(probe))

    with ThreadPoolExecutor(2) as threads:
        watchers = [threads.submit(memory), threads.submit(waits)]
        try:
            yield seen
        finally:
            stop.set()
    for watcher in watchers:
        watcher.result()


def _resident(process):
    try:
        return process.memory_info().rss
    except psutil.NoSuchProcess:
        return 0


def _serving(env, config=""):
    folder = env.folder()
    return env.serving(over_http.config() + write_tools(folder, 1) + config, folder)


def large_calls(env):
    """Each load gets a new runtime. Meanwhile another caller makes two small calls a second."""
    for name, load in _LOADS.items():
        with _serving(env) as runtime:
            env.settle(runtime)
            yield from _under_load(runtime, load(runtime), f"{CALLERS} callers, {name}")


def _under_load(runtime, call, label):
    other = runtime.client(token=token_for(runtime, "bench"))

    def small():
        check(other.call("calculate", {"expression": "1+1"}).outcome, "OK")

    def is_answered(_):
        try:
            call()
        except toolcell.RpcError as error:
            assert error.reason == "TOO_MANY_LARGE_CALLS", error
            return False
        except over_http.Refused:
            return False
        return True

    with _watching(runtime, small, gap=0.5) as seen, ThreadPoolExecutor(CALLERS) as threads:
        answered = sum(threads.map(is_answered, range(CALLERS)))
    yield Row(f"{label}: answered, not refused", answered, "calls")
    yield Row(f"{label}: peak memory", seen["MiB"], "MiB", target=_MAX_MIB)
    yield Row(f"{label}: a small call's longest wait", seen["ms"], "ms", target=1000)


def long_lists(env):
    """One call with millions of values and a rule that reads them, beside ListTools."""
    with _serving(env, _RULE) as runtime:
        client, other = runtime.client(), runtime.client(token=token_for(runtime, "bench"))
        arguments = '{"numbers":[' + ",".join(["7"] * 2_600_000) + "]}"
        with _watching(runtime, other.list_tools) as seen:
            done = []
            ms = timed(lambda: done.append(client.call(TOOL, arguments, request_id="list")))
        check(str(done[0].outcome), "OK")
    label = "A list of 2.6 million integers"
    yield Row(label, ms, "ms")
    yield Row(f"{label}: peak memory", seen["MiB"], "MiB", target=_MAX_MIB)
    yield Row(f"{label}: another caller's longest wait", seen["ms"], "ms", target=100)


ROWS = [large_calls, long_lists]
