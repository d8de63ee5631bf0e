"""`toolcell agent-server` as a process, with a real runtime and a scripted model."""

import secrets
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from hypothesis import given
from hypothesis import strategies as st

from tests.actions import approve
from tests.harness import eventually
from tests.orchestrator.scripted import Fail, call
from tests.orchestrator.servers.operator_actions import open_calls, spans
from tests.orchestrator.servers.processes import started
from toolcell import Client, ConfigError, RpcError
from toolcell.v1.agent_pb2 import ListAgentsRequest, RunRequest, RunResult
from toolcell.v1.agent_pb2_grpc import AgentStub
from toolcell_orchestrator import StopReason
from toolcell_orchestrator.servers.address import ListenAddress
from toolcell_orchestrator.servers.auth import Caller


@pytest.fixture(scope="module")
def address(site, tokens):
    flags, env = ["--listen", "127.0.0.1:0", "--max-runs", 1], {"TOOLCELL_TOKEN": tokens["service"]}
    with started(site, "agent-server", *flags, env=env) as server:
        yield server.address


@pytest.fixture
def run(address, tokens):
    def as_caller(caller="ana", end_user=None, **request):
        with Client(address, token=tokens.get(caller, caller), end_user=end_user) as client:
            yield from client.service(AgentStub).Run(RunRequest(**{"agent": "helper"} | request))

    return as_caller


def refusal(replies):
    with pytest.raises(RpcError) as raised:
        list(replies)
    return raised.value


def test_a_run_streams_its_calls_and_its_answer(site, run, model, tokens):
    model.play([[call("run_python", code="print(6*7)")], "It is 42."])
    replies = list(run(prompt="What is 6*7?"))
    kinds = [reply.WhichOneof("event") for reply in replies]
    assert kinds == ["tool_started", "tool_finished", "text", "text", "result"]
    result, finished = replies[-1].result, replies[1].tool_finished
    assert result.stop_reason == RunResult.STOP_REASON_COMPLETED
    assert result.text == "".join(reply.text for reply in replies) == "It is 42."
    assert (result.turns, result.usage.output_tokens) == (2, 20)
    assert site.client(token=tokens["ana"]).get_call(finished.call_id).stdout == b"42\n"


@pytest.mark.parametrize(
    ("caller", "code"),
    [(None, "UNAUTHENTICATED"), ("wrong", "UNAUTHENTICATED"), ("maria", "PERMISSION_DENIED")],
)
def test_no_model_is_asked_for_a_caller_that_the_runtime_refuses(run, model, caller, code):
    model.play(["Hello."])
    assert refusal(run(caller, prompt="Hi")).code.name == code
    assert refusal(run(caller, agent="missing")).code.name == code
    assert not model.requests
    assert list(run("ben", prompt="Hi"))[-1].result.text == "Hello."


@pytest.mark.parametrize(
    ("caller", "offered"), [("ana", ["calculate", "run_python"]), ("ben", ["calculate"])]
)
def test_a_run_has_the_tools_that_both_caller_and_service_have(run, model, caller, offered):
    model.play([[call("run_shell", command="true"), call("run_python", code="pass")], "Done."])
    replies = list(run(caller, prompt="Try."))
    assert [name for name in model.requests[0].tools if name != "read_result"] == offered
    ran = {r.tool_finished.tool for r in replies if r.tool_finished.outcome == "OK"}
    assert ran == set(offered) - {"calculate"}


def test_a_conversation_is_kept_for_its_caller_and_end_user(run, model):
    model.play(lambda request: "|".join(request.prompts))

    def said(prompt, caller, end_user):
        return list(run(caller, end_user, prompt=prompt, conversation_id="c"))[-1].result.text

    assert said("first", "ana", "zoë") == "first"
    assert said("second", "ana", "zoë") == "first|second"
    assert said("third", "ana", "yan") == "third"
    assert said("fourth", "ben", "zoë") == "fourth"


def test_a_run_pauses_for_approval_and_resumes(site, run, model):
    model.play([[call("calculate", expression="1000 + 1")], lambda request: request.results[0]])
    paused = list(run(prompt="Add."))[-1].result
    assert paused.stop_reason == RunResult.STOP_REASON_PENDING_APPROVAL
    [intent] = open_calls(site, pending=True)
    assert (intent.caller, intent.acting_service) == ("ana", "service")
    approve(site, paused.pending[0].call_id, wait=True)
    again = {"resume": True, "conversation_id": paused.conversation_id}
    assert refusal(run("ben", **again)).reason == "CONVERSATION"
    assert "1001" in list(run(**again))[-1].result.text


def test_a_run_is_one_trace_under_the_callers_span(site, address, model, tokens):
    model.play([[call("calculate", expression="1")], "Done."])
    trace_id, parent = secrets.token_hex(16), secrets.token_hex(8)
    metadata = {"authorization": f"Bearer {tokens['ben']}"}
    metadata["traceparent"] = f"00-{trace_id}-{parent}-01"
    with grpc.insecure_channel(address) as channel:
        request = RunRequest(agent="helper", prompt="Go.")
        *_, last = AgentStub(channel).Run(request, metadata=tuple(metadata.items()))
    assert last.result.trace_id == trace_id
    ben = site.client(token=tokens["ben"])
    wanted = {"invoke_agent", "chat", "execute_tool"}
    eventually(lambda: wanted <= {span.name.split()[0] for span in spans(ben, trace_id)})
    found = spans(ben, trace_id)
    assert {span.parent_span_id for span in found} - {span.span_id for span in found} == {parent}


def test_bad_requests_and_model_failures_are_named(run, model):
    model.play([Fail(401, "Incorrect key sk-secret")])
    assert refusal(run(agent="missing", prompt="Hi")).code.name == "NOT_FOUND"
    for request in ({"agent": "", "prompt": "Hi"}, {"prompt": " "}, {"resume": True}):
        assert refusal(run(**request)).code.name == "INVALID_ARGUMENT"
    failed = refusal(run(prompt="Hi"))
    assert (failed.code.name, failed.reason) == ("ABORTED", "MODEL_FAILED")
    assert "401" in str(failed) and "sk-secret" not in str(failed)


def test_health_and_reflection_need_no_token_but_the_agents_do(address, tokens):
    with grpc.insecure_channel(address) as channel:
        request = health_pb2.HealthCheckRequest(service="toolcell.v1.Agent")
        status = health_pb2_grpc.HealthStub(channel).Check(request).status
        assert status == health_pb2.HealthCheckResponse.SERVING
        database = ProtoReflectionDescriptorDatabase(channel)
        assert database.FindFileContainingSymbol("toolcell.v1.Agent").service[0].name == "Agent"
    with Client(address) as nobody, pytest.raises(RpcError, match="Bearer"):
        nobody.service(AgentStub).ListAgents(ListAgentsRequest())
    with Client(address, token=tokens["ben"]) as ben:
        agents = ben.service(AgentStub).ListAgents(ListAgentsRequest()).agents
    assert [(a.name, a.description) for a in agents] == [("helper", "Helps."), ("other", "")]


def test_runs_are_bounded_and_cancelling_one_ends_its_call(site, run, model, tokens):
    model.play([[call("run_python", code="import time; time.sleep(300)")], "Free."])
    replies = run(prompt="Sleep.")
    next(replies)
    [intent] = eventually(lambda: open_calls(site))
    busy = refusal(run(prompt="Hi"))
    assert (busy.code.name, busy.retry_after) == ("RESOURCE_EXHAUSTED", 1)
    replies.close()
    ended = site.client(token=tokens["ana"]).wait_call(intent.call_id, timeout=25)
    assert ended.outcome == "CANCELLED"

    def answered():
        try:
            return list(run(prompt="Hi"))[-1].result.text
        except RpcError as error:
            assert error.reason == "TOO_MANY_RUNS"

    assert eventually(answered) == "Free."


def test_one_caller_cannot_take_every_place(site, model, tokens):
    go_on = threading.Event()
    model.play(lambda request: "Done." if "Hi" in request.prompts or go_on.wait(120) else "Late.")
    flags, env = ["--listen", "127.0.0.1:0", "--max-runs", 8], {"TOOLCELL_TOKEN": tokens["service"]}
    with started(site, "agent-server", *flags, env=env) as server, ThreadPoolExecutor(7) as threads:

        def said(caller, prompt):
            with Client(server.address, token=tokens[caller]) as client:
                request = RunRequest(agent="helper", prompt=prompt)
                return list(client.service(AgentStub).Run(request))[-1].result.text

        held = [threads.submit(said, "ana", "Wait.") for _ in range(7)]
        try:
            eventually(lambda: len(model.requests) == 7)
            with pytest.raises(RpcError, match="7 runs under way"):
                said("ana", "Hi")
            assert said("ben", "Hi") == "Done."
        finally:
            go_on.set()
        assert [each.result() for each in held] == ["Done."] * 7


def test_the_private_socket_needs_no_token_and_sigterm_lets_a_run_finish(site, model):
    go_on = threading.Event()
    model.play([[call("calculate", expression="1")], lambda _: go_on.wait(120) and "Finished."])
    with started(site, "agent-server") as server, Client(server.address) as client:
        assert server.address.startswith("unix:")
        agents = client.service(AgentStub)
        replies = agents.Run(RunRequest(agent="helper", prompt="Go."))
        next(replies)
        server.process.send_signal(signal.SIGTERM)

        def refuses():
            try:
                agents.ListAgents(ListAgentsRequest())
            except RpcError:
                return True

        eventually(refuses)
        go_on.set()
        assert list(replies)[-1].result.text == "Finished."
        assert server.process.wait(60) == 0


def test_the_private_socket_does_not_lend_the_services_own_token(site, tokens):
    with started(site, "agent-server", env={"TOOLCELL_TOKEN": tokens["service"]}) as server:
        with Client(server.address) as nobody, pytest.raises(RpcError, match="Bearer"):
            nobody.service(AgentStub).ListAgents(ListAgentsRequest())
        with Client(server.address, token=tokens["ben"]) as ben:
            assert ben.service(AgentStub).ListAgents(ListAgentsRequest()).agents


def test_tls_is_served(site, tokens, tls):
    flags, authority = tls
    with (
        started(site, "agent-server", "--listen", "127.0.0.1:0", *flags) as server,
        Client(server.address, token=tokens["ben"], ca=authority) as ben,
    ):
        assert ben.service(AgentStub).ListAgents(ListAgentsRequest()).agents


def test_a_service_that_could_approve_does_not_start(site, tokens):
    done = site.cli("agent-server", env={"TOOLCELL_TOKEN": tokens["maria"]})
    assert done.returncode == 1 and "own credential" in done.stderr


def test_a_port_off_loopback_needs_a_sound_certificate(tls):
    (_, certificate, _, key), authority = tls
    assert ListenAddress.parse("[::1]:7450", None, None).address() == "[::1]:7450"
    assert ListenAddress.parse("0.0.0.0:7450", certificate, key).port == 7450
    for arguments, cause in [
        (("0.0.0.0:7450", None, None), "in the clear"),
        (("0.0.0.0:7450", authority, key), "its key"),
        (("0.0.0.0:7450", certificate, None), "both"),
        (("7450", None, None), "HOST:PORT"),
        (("localhost:70000", None, None), "HOST:PORT"),
        ((None, certificate, key), "need --listen"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            ListenAddress.parse(*arguments)


@given(st.sampled_from(["", "Bearer", "bearer ", "Basic "]), st.text(), st.text(), st.booleans())
def test_a_credential_that_is_given_never_reads_as_the_own_user(
    scheme, token, end_user, allow_local
):
    headers = {"authorization": scheme + token, "toolcell-end-user": end_user}
    try:
        served = Caller.from_headers(headers, allow_local=allow_local)
    except RpcError as error:
        assert error.code.name in ("UNAUTHENTICATED", "INVALID_ARGUMENT")
    else:
        assert served.token is not None


def test_every_stop_reason_has_a_number():
    assert set(RunResult.StopReason.keys()[1:]) == {f"STOP_REASON_{each}" for each in StopReason}
