"""The call path with a real store, real contracts and real policy, on the in-memory engine."""

import asyncio
import json
import tomllib
from contextlib import AsyncExitStack
from dataclasses import replace

import pytest

from tests.calls.tools import write_tool
from tests.new_stores import write_empty_store
from tests.sandbox.memory_engine import PROGRAM, MemoryEngine, ToolFailure, memory_pool
from toolcell import Outcome
from toolcell.v1.runtime_pb2 import ExecuteRequest
from toolcell_runtime import contracts
from toolcell_runtime.app.config import Config
from toolcell_runtime.app.reloading import snapshot_of
from toolcell_runtime.calls.approvals import PendingCalls, decision
from toolcell_runtime.calls.control import CallControl
from toolcell_runtime.calls.request import CallRequest
from toolcell_runtime.calls.runner import CallRunner
from toolcell_runtime.calls.snapshot import LiveSnapshot
from toolcell_runtime.calls.webhook import Webhook
from toolcell_runtime.catalog import Catalog
from toolcell_runtime.catalog.loading import bind_tool
from toolcell_runtime.core.errors import RequestError, unavailable
from toolcell_runtime.egress import Egress
from toolcell_runtime.policy.access import DISABLED_TOOL
from toolcell_runtime.store import open_store
from toolcell_runtime.telemetry import Telemetry

PASSWORD = "string password = 2 [(toolcell.v1.sensitive) = true];"
RULE = """
[[rules]]
name = "{effect}"
when = 'args.text == "{text}"'
effect = "{effect}"
"""
RULES = RULE.format(text="no", effect="deny") + RULE.format(text="ask", effect="require_approval")


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runner")
    write_tool(folder, "login", fields=PASSWORD)
    write_tool(folder, "spare", fields="string password = 2;")
    return contracts.load([folder / "tools"], folder / "cache").contracts


class Runtime:
    """The parts of a runtime below its transports."""

    async def open(self, stack, tools, home):
        self.tools, self.engine = tools, MemoryEngine(lambda call: {"text": call.arguments["text"]})
        write_empty_store(home)
        self.store = await stack.enter_async_context(open_store(Config().store, home))
        pool = await stack.enter_async_context(memory_pool(self.engine, warm=1))
        self.telemetry = Telemetry(Config().telemetry, self.store)
        stack.push_async_callback(self.telemetry.flush)
        self.live = LiveSnapshot(snapshot_of(Config()), self.store.state)
        webhook = Webhook(self.store.keyring.derive_secret)
        pending = PendingCalls(self.store.ledger, self.live, self.telemetry, webhook)
        self.runner = CallRunner(self.live, self.store, pool, self.telemetry, pending)
        stack.push_async_callback(self.runner.drain, asyncio.Event())
        self.configure(RULES)

    def configure(self, text):
        config = Config.model_validate(tomllib.loads(text))
        tools = {each.name: bind_tool(each, PROGRAM, config, Egress(config)) for each in self.tools}
        self.live.replace(replace(snapshot_of(config), catalog=Catalog(tools)))

    def start(self, text="hi", tool="login", password="", **fields):
        arguments = json.dumps({"text": text, "password": password})
        envelope = ExecuteRequest(tool=tool, arguments_json=arguments, **fields)
        caller = self.live.current.policy.callers.caller("local")
        timeline = self.telemetry.timeline("test", {})
        control = CallControl(CallRequest.new(envelope, caller, timeline), timeline)
        return control, asyncio.create_task(self.runner.execute(control))

    async def call(self, *args, **fields):
        return (await self.start(*args, **fields)[1]).answer

    async def stored(self, call):
        return await self.store.ledger.get(call.call_id)


@pytest.fixture
async def runtime(tools, tmp_path):
    async with AsyncExitStack() as stack:
        await (runtime := Runtime()).open(stack, tools, tmp_path)
        yield runtime


def outcome(call):
    return Outcome.from_proto(call.outcome)


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.001)


async def test_the_intent_is_stored_before_the_tool_runs_and_the_outcome_before_the_reply(runtime):
    async def handler(call):
        stored = await runtime.store.ledger.get(call.context["call_id"])
        return {"text": outcome(stored.call)}

    runtime.engine.handler = handler
    call = await runtime.call()
    assert json.loads(call.result_json) == {"text": "RUNNING"}
    assert (await runtime.stored(call)).call == call


async def test_nothing_runs_while_the_intent_cannot_be_stored(runtime, monkeypatch):
    async def refuse(*_):
        raise unavailable("LEDGER_UNAVAILABLE", "The disk is full.")

    with monkeypatch.context() as patch, pytest.raises(RequestError, match="disk is full"):
        patch.setattr(runtime.store.ledger, "begin", refuse)
        await runtime.call(request_id="r")
    assert runtime.engine.calls == []
    assert outcome(await runtime.call(request_id="r")) == "OK"


async def test_an_outcome_that_cannot_be_stored_yet_keeps_its_request_id(runtime, monkeypatch):
    async def refuse(*_, **__):
        raise unavailable("LEDGER_UNAVAILABLE", "The disk is full.")

    monkeypatch.setattr("toolcell_runtime.calls.recording._OUTCOME_WAIT_SECONDS", 0)
    with monkeypatch.context() as patch, pytest.raises(RequestError) as raised:
        patch.setattr(runtime.store.ledger, "finish", refuse)
        await runtime.call(request_id="r")
    assert raised.value.reason == "OUTCOME_NOT_RECORDED"
    assert outcome(await runtime.call(request_id="r")) == "OK"
    assert len(runtime.engine.calls) == 1


@pytest.mark.parametrize(
    ("fields", "expected", "has_version", "rule", "sensitive"),
    [
        ({"tool": "nope"}, "UNKNOWN_TOOL", False, "", [""]),
        ({"text": "x" * 101}, "INVALID_ARGUMENTS", True, "", ["/password"]),
        ({"text": "no"}, "DENIED", True, "deny", ["/password"]),
        ({"text": "ask"}, "PENDING_APPROVAL", True, "require_approval", ["/password"]),
        ({"text": "yes"}, "OK", True, "(role)", ["/password"]),
    ],
)
async def test_a_call_is_recorded_with_all_that_its_checks_found(
    runtime, fields, expected, has_version, rule, sensitive
):
    stored = await runtime.stored(await runtime.call(password="hunter2", **fields))
    assert outcome(stored.call) == expected
    assert (bool(stored.intent.tool_version), stored.intent.decision.rule) == (has_version, rule)
    assert list(stored.body.sensitive) == sensitive
    assert len(runtime.engine.calls) == (expected == "OK")


async def test_an_approved_call_runs_once_however_often_it_is_approved_or_repeated(runtime):
    waiting = await runtime.call("ask", request_id="r")
    copies = [await runtime.stored(waiting) for _ in range(3)]
    approvals = [runtime.runner.resume(each, decision("maria", True)) for each in copies]
    ends = await asyncio.gather(*approvals, return_exceptions=True)
    assert sorted(getattr(end, "reason", "") for end in ends) == ["", "NOT_PENDING", "NOT_PENDING"]
    repeats = await asyncio.gather(*(runtime.call("ask", request_id="r") for _ in range(3)))
    assert {(each.call_id, outcome(each)) for each in repeats} == {(waiting.call_id, "OK")}
    assert len(runtime.engine.calls) == 1


async def test_a_queued_call_meets_the_rules_that_are_in_force_at_its_turn(runtime):
    release = asyncio.Event()

    async def handler(call):
        await release.wait()
        return {}

    runtime.engine.handler = handler
    runtime.configure("queue.max_running = 1")
    tasks = [runtime.start(text)[1] for text in ("first", "no", "yes")]
    await until(lambda: runtime.runner.admission.queued == 2)
    runtime.configure("queue.max_running = 1" + RULES)
    release.set()
    assert [outcome((await task).call) for task in tasks] == ["OK", "DENIED", "OK"]


async def test_disabling_a_tool_cancels_its_running_call_and_no_other(runtime):
    runtime.engine.handler = lambda call: call.hang()
    (_, doomed), (control, spared) = runtime.start(), runtime.start(tool="spare")
    await until(lambda: len(runtime.engine.calls) == 2)
    await runtime.store.state.put(DISABLED_TOOL, "login", {}, actor="test")
    assert outcome((await doomed).call) == "CANCELLED"
    assert not spared.done()
    await runtime.runner.cancel(control.request.intent.call_id, "Enough.")
    assert (await spared).call.error == "Enough."


@pytest.mark.parametrize(("request_id", "expected"), [("", "CANCELLED"), ("r", "OK")])
async def test_hanging_up_ends_only_a_call_with_no_request_id(runtime, request_id, expected):
    async def handler(call):
        await hung_up.wait()
        return {}

    hung_up, runtime.engine.handler = asyncio.Event(), handler
    control, task = runtime.start(request_id=request_id)
    await until(lambda: runtime.engine.calls)
    task.cancel()
    await asyncio.wait([task])
    if request_id:
        hung_up.set()
    call_id = control.request.intent.call_id
    assert (
        outcome(
            (await runtime.runner.registry.wait_for_result(call_id, through_approval=False)).answer
        )
        == expected
    )


async def test_a_fallback_answers_and_keeps_the_first_tools_sensitive_marks(runtime):
    def handler(call):
        if call.tool == "login":
            raise ToolFailure("Busy.", transient=True)
        return {"text": "spare"}

    runtime.engine.handler = handler
    runtime.configure('grants.login = { pin = false, fallback = "spare" }')
    answer = await runtime.call(password="hunter2", request_id="r")
    assert (answer.tool, json.loads(answer.result_json)) == ("spare", {"text": "spare"})
    assert list((await runtime.stored(answer)).body.sensitive) == ["/password"]
    assert await runtime.call(password="hunter2", request_id="r") == answer


async def test_a_fault_in_the_runtime_is_unknown_and_never_runs_again(runtime, monkeypatch):
    monkeypatch.setattr("toolcell_runtime.calls.execution.Execution._result", lambda *_: 1 / 0)
    assert outcome(await runtime.call(request_id="r")) == "UNKNOWN"
    assert outcome(await runtime.call(request_id="r")) == "UNKNOWN"
    assert len(runtime.engine.calls) == 1
