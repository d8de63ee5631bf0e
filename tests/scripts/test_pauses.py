import re
import signal
from contextlib import closing

import pytest

from tests.actions import approve, refusal, token_for
from tests.harness import eventually
from tests.telemetry.test_console import running
from toolcell.v1 import approvals_pb2 as api
from toolcell.v1.approvals_pb2_grpc import ApprovalsStub


def omar(rt):
    return rt.client(token=token_for(rt, "omar")).service(ApprovalsStub)


def now(rt, call_id):
    return rt.client(token=rt.token).get_call(call_id)


def ended(rt, call):
    return rt.client(token=rt.token).wait_call(call.call_id, timeout=60)


def next_wait(rt, call):
    return eventually(lambda: set(now(rt, call.call_id).waiting_for) - set(call.waiting_for))


def test_three_refunds_are_each_paid_once_across_a_killed_runtime(rt, run, paid):
    code = "for amount in 10, 70, 20: print(tools.refund(amount=amount)['text'])"
    call = run(code)
    assert (call.outcome, paid()) == ("PENDING_APPROVAL", [10])
    eventually(lambda: call.sandbox_id not in rt.containers())
    rt.stop(signal.SIGKILL)
    rt.start()
    [waiting] = omar(rt).ListApprovals(api.ListApprovalsRequest()).calls
    assert (waiting.tool, waiting.script, [waiting.call_id]) == ("refund", code, call.waiting_for)
    assert refusal(lambda: approve(rt, call.call_id)) == "NOT_PENDING"
    omar(rt).ApproveCall(api.ApproveCallRequest(call_id=waiting.call_id))
    call = ended(rt, call)
    assert (call.outcome, call.stdout) == ("OK", b"paid 10\npaid 70\npaid 20\n")
    assert paid() == [10, 70, 20]


def test_a_script_pauses_many_times_and_sees_a_denial(rt, run, paid):
    call = run("""
        # review me
        for amount in 1, 60, 1, 60:
            try: print(tools.refund(amount=amount)["text"])
            except tools.CallError as error: print(error.outcome)
    """)
    approve(rt, call.call_id)
    [first] = next_wait(rt, call)
    call = now(rt, call.call_id)
    omar(rt).DenyCall(api.DenyCallRequest(call_id=first))
    approve(rt, *next_wait(rt, call))
    assert ended(rt, call).stdout == b"paid 1\nDENIED\npaid 1\npaid 60\n"
    assert paid() == [1, 1, 60]


def test_a_replay_matches_calls_that_come_in_another_order(rt, run, paid):
    call = run("""
        import random
        first = random.sample(range(1, 5), 4)
        tools.map("refund", [{"amount": n} for n in first])
        print(len(tools.map("refund", [{"amount": n} for n in (5, 80, 6, 7)])))
    """)
    approve(rt, *call.waiting_for)
    assert ended(rt, call).stdout == b"4\n"
    assert sorted(paid()) == [1, 2, 3, 4, 5, 6, 7, 80]


def test_a_replay_that_takes_another_path_runs_nothing_new(rt, run, paid):
    call = run("import uuid; tools.refund(1, note=uuid.uuid4()); tools.refund(90); tools.refund(2)")
    approve(rt, *call.waiting_for)
    call = ended(rt, call)
    assert call.outcome == "TOOL_ERROR" and "did not make the same calls" in call.error
    assert paid() == [1, 90] and call.error.count("- refund(") == 2


def test_cancelling_a_paused_script_withdraws_its_call(rt, run, paid):
    call = run("tools.refund(1); tools.refund(90)")
    cancelled = rt.client(token=rt.token).cancel_call(call.call_id)
    assert cancelled.outcome == "CANCELLED" and "refund: 1 OK" in cancelled.error
    assert now(rt, *call.waiting_for).outcome == "CANCELLED"
    assert refusal(lambda: approve(rt, *call.waiting_for)) == "NOT_PENDING" and paid() == [1]


def test_the_ledger_verifies_with_a_script_paused_and_after_it_has_ended(rt, run):
    call = run("tools.refund(90)")
    assert (verified := rt.cli("audit", "verify")).returncode == 0, verified
    approve(rt, *call.waiting_for)
    assert ended(rt, call).outcome == "OK"
    assert (verified := rt.cli("audit", "verify")).returncode == 0, verified


@pytest.mark.integration
def test_a_script_that_is_lost_while_it_runs_lists_its_calls_and_never_runs_again(rt, run, paid):
    code = "import time; tools.refund(90); tools.refund(2); time.sleep(200)"
    call = run(code, request_id="lost")
    approve(rt, *call.waiting_for)
    eventually(lambda: paid() == [90, 2])
    rt.stop(signal.SIGKILL)
    rt.start()
    call = ended(rt, call)
    assert (call.outcome, [each.tool for each in call.inner_calls]) == ("UNKNOWN", ["refund"] * 2)
    assert run(code, request_id="lost").error == call.error and "- refund: " in call.error
    assert paid() == [90, 2]


def test_the_trace_the_console_and_the_commands_show_a_script_with_its_calls(rt, run):
    call = run("tools.calculate('1'); tools.refund(90)  # <b>")
    first, waiting = (each.call_id for each in call.inner_calls)
    with running(rt, "--no-browser") as console, closing(console.session()) as http:
        assert f"/calls/{first}" in http.get(f"calls/{call.call_id}").text
        assert f"/calls/{call.call_id}" in http.get(f"calls/{first}").text
        assert "tools.refund(90)  # &lt;b&gt;" in http.get(f"approvals/{waiting}").text
    assert "tools.refund(90)" in rt.cli("approvals", "show", waiting).stdout
    assert rt.cli("approvals", "approve", "--yes", waiting).returncode == 0
    assert now(rt, call.call_id).outcome == "OK"
    listed = rt.cli("audit", "list", "--limit", "3").stdout
    assert re.findall(r"run_script|↳ \w+", listed) == ["run_script", "↳ calculate", "↳ refund"]
    assert f"{waiting} refund OK" in rt.cli("audit", "show", call.call_id).stdout
    assert re.search(r"run_script.*\n +call calculate", rt.cli("trace", call.trace_id).stdout)
