"""Runs docs/guides/frameworks.md on each real framework, alone with toolcell-client."""

import json
from pathlib import Path

import pytest

from tests.actions import approve
from tests.client.application import Application, asked, output_of, variables_for
from tests.client.ledger import call_id_of, recorded, records_of
from tests.installs import CACHE, python_environment, uv
from tests.orchestrator.scripted import Call, ScriptedModel
from toolcell.v1 import approvals_pb2, approvals_pb2_grpc

pytestmark = pytest.mark.integration

PAGE = (Path(__file__).parents[2] / "docs/guides/frameworks.md").read_text()
# For each of the page's sections: what to install, and code to follow its examples. `pause` runs
# until a call needs approval, and `resume` continues in another process from the file "saved".
FRAMEWORKS = {
    "Pydantic AI": {
        "install": ["pydantic-ai==2.85.0"],
        "pause": """
import pickle
result = agent.run_sync("Go.", output_type=[str, DeferredToolRequests])
Path("saved").write_bytes(pickle.dumps((result.output, result.all_messages())))
print(*(each["toolcell"]["call_id"] for each in result.output.metadata.values()))
""",
        "resume": """
import pickle
requests, history = pickle.loads(Path("saved").read_bytes())
results = asyncio.run(toolset.results_for(requests))
print(agent.run_sync(message_history=history, deferred_tool_results=results).output)
""",
    },
    "OpenAI Agents SDK": {
        "install": ["openai-agents==0.30.0"],
        "pause": """
result = Runner.run_sync(agent, "Go.")
Path("saved").write_text(result.to_state().to_string())
print(*(asyncio.run(tools.call_for(item)).call_id for item in result.interruptions))
""",
        "resume": """
from agents import RunState
state = asyncio.run(RunState.from_string(agent, Path("saved").read_text()))
for item in state.get_interruptions():
    state.approve(item)
print(Runner.run_sync(agent, state).final_output)
""",
    },
    "LangChain": {
        "install": ["langchain==1.7.1", "langchain-openai==1.8.11", "langgraph-checkpoint-sqlite"],
        "pause": """
from langgraph.checkpoint.sqlite import SqliteSaver
with SqliteSaver.from_conn_string("saved") as agent.checkpointer:
    result = agent.invoke({"messages": "Go."}, {"configurable": {"thread_id": "t"}})
print(*(each.value["toolcell"]["call_id"] for each in result["__interrupt__"]))
""",
        "resume": """
from langgraph.checkpoint.sqlite import SqliteSaver
with SqliteSaver.from_conn_string("saved") as agent.checkpointer:
    result = agent.invoke(Command(resume=True), {"configurable": {"thread_id": "t"}})
print(result["messages"][-1].text)
""",
    },
}
ASK = 'print(asyncio.run(ask("Go.")))'


@pytest.fixture(scope="module", params=FRAMEWORKS)
def installed(request, client_wheel):
    folder = CACHE / "frameworks" / request.param.replace(" ", "-")
    requirements = FRAMEWORKS[request.param]["install"]
    return request.param, python_environment(folder, client_wheel, *requirements)


@pytest.fixture
def model():
    with ScriptedModel() as model:
        yield model
    assert not model.refusals


@pytest.fixture
def app(installed, site, model, tmp_path):
    return Application(PAGE, *installed, tmp_path, variables_for(site, model))


def only_for(name):
    return pytest.mark.parametrize("installed", [name], indirect=True)


def test_the_first_example_runs_sandboxed_calls_and_reports_failures(app, model):
    calls = [
        asked("run_python", code="print(6765)"),
        asked("calculate", config="wrong"),
        asked("run_shell", command="echo broke >&2; exit 3"),
    ]
    model.play([calls, "It is 6765."])
    assert app.run(app.examples[0]) == "It is 6765."
    printed, invalid, failed = model.requests[-1].results
    assert "6765" in printed and "broke" in failed
    assert "INVALID_ARGUMENTS" in invalid and "config" in invalid


def test_a_model_that_repeats_its_ids_gets_new_results(app, model):
    code = json.dumps({"code": "import uuid; print(uuid.uuid4())"})
    model.checked = False
    model.play([[Call("run_python", code, "call_0")], lambda request: request.results[-1]] * 2)
    twice = """
async def main():
    print(await ask("Go."), await ask("Go."), sep="\\n")
asyncio.run(main())
"""
    first, second = app.run(app.program(twice)).splitlines()
    assert "stdout" in first and first != second


def test_the_approval_example_tells_the_model_each_decision(app, model, site):
    calls = [asked("calculate", expression=text) for text in ("1+1", "777+1", "777+2")]
    model.play([calls, "Done."])
    with app.running(app.program(ASK)) as process:
        approve(site, call_id_of(site, calls[1].id))
        denial = approvals_pb2.DenyCallRequest(call_id=call_id_of(site, calls[2].id), comment="No!")
        site.operator().service(approvals_pb2_grpc.ApprovalsStub).DenyCall(denial)
        assert output_of(process) == "Done."
    results = "".join(model.requests[-1].results)
    assert '"778"' in results and "No!" in results and '"2"' in results and "779" not in results
    assert [len(records_of(site, call.id)) for call in calls] == [1, 1, 1]


def test_a_paused_run_continues_in_another_process(app, model, site):
    model.play([[call := asked("calculate", expression="777*2")], "Done."])
    call_id = app.run(app.program(FRAMEWORKS[app.name]["pause"]))
    assert site.client().get_call(call_id).outcome == "PENDING_APPROVAL"
    approve(site, call_id, wait=True)
    assert app.run(app.program(FRAMEWORKS[app.name]["resume"])) == "Done."
    assert model.requests[-1].results == ['{"value":"1554"}']
    assert call_id_of(site, call.id) == call_id


def test_cancelling_the_run_cancels_the_call(app, model, site):
    model.play([[call := asked("run_shell", command="sleep 25")]])
    cancel = """
async def main():
    run = asyncio.create_task(ask("Go."))
    await asyncio.to_thread(input)
    run.cancel()
    await asyncio.wait([run])
asyncio.run(main())
"""
    with app.running(app.program(cancel)) as process:
        call_id = call_id_of(site, call.id)
        print(file=process.stdin, flush=True)
        output_of(process)
    assert site.client().wait_call(call_id).outcome == "CANCELLED"


def test_the_record_has_the_end_user_a_request_id_and_the_trace(app, model, site):
    uv("pip", "install", "--quiet", "--python", app.python, "opentelemetry-api")
    model.play([[call := asked("calculate", expression="1")], "Done."])
    traced = f"""
from opentelemetry import trace
with trace.use_span(trace.NonRecordingSpan(trace.SpanContext(0x{"ab" * 16}, 1, False))):
    {ASK}
"""
    app.run(app.program(traced).replace("Client()", 'Client().for_end_user("ana")'))
    [record] = records_of(site, call.id)
    assert (record.intent.end_user, record.intent.trace_id) == ("ana", "ab" * 16)
    assert record.intent.request_id


def test_without_pausing_the_run_waits_for_the_approver(app, model, site):
    model.play([[call := asked("calculate", expression="777")], "Done."])
    with app.running(app.examples[0].replace("Client()", "Client(), pause=False")) as process:
        approve(site, call_id_of(site, call.id))
        assert output_of(process) == "Done."
    assert model.requests[-1].results == ['{"value":"777"}']


@only_for("OpenAI Agents SDK")
def test_the_agents_sdk_s_rejection_withdraws_the_call(app, model, site):
    model.play([[call := asked("calculate", expression="777")], "Done."])
    reject = """
async def main():
    result = await Runner.run(agent, "Go.")
    await tools.reject(state := result.to_state(), result.interruptions[0])
    print((await Runner.run(agent, state)).final_output)
asyncio.run(main())
"""
    assert app.run(app.program(reject)) == "Done."
    assert site.client().get_call(call_id_of(site, call.id)).outcome == "CANCELLED"


@only_for("OpenAI Agents SDK")
def test_the_agents_sdk_s_hooks_run_before_a_call_that_needs_no_approval(app, model, site):
    stopped, allowed = asked("calculate", expression="1"), asked("calculate", expression="2")
    model.play([[stopped], [allowed], "Done."])
    hooked = """
from agents import RunHooks, UserError
class Stop(RunHooks):
    async def on_tool_start(self, *_):
        raise UserError("Stopped.")
try:
    Runner.run_sync(agent, "Go.", hooks=Stop())
except UserError:
    Runner.run_sync(agent, "Go.")
"""
    app.run(app.program(hooked))
    assert call_id_of(site, allowed.id) and not recorded(site, stopped.id)


@only_for("OpenAI Agents SDK")
def test_the_agents_sdk_does_not_pause_on_an_id_that_repeats(app, model, site):
    model.play([[Call("calculate", '{"expression": "777"}', "call_1")], "Done."])
    with app.running(app.examples[0]) as process:
        approve(site, call_id_of(site, "call_1"))
        assert output_of(process) == "Done."
