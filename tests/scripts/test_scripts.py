import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.actions import token_for
from tests.harness import eventually
from toolcell.v1 import audit_pb2, audit_pb2_grpc


def printed(call):
    assert call.outcome == "OK", (call.error, call.stderr)
    return call.stdout.decode().splitlines()


def record(rt, call_id):
    audit = rt.operator().service(audit_pb2_grpc.AuditStub)
    return audit.GetRecord(audit_pb2.GetRecordRequest(call_id=call_id)).record


def outcome_of(expression):
    return f"try:\n {expression}; print('OK')\nexcept tools.CallError as e: print(e.outcome)\n"


def test_a_tool_is_a_function_with_its_contracts_signature_and_docstring(run):
    call = run("""
        import inspect, tools
        print(inspect.signature(tools.refund), tools.refund.__doc__.splitlines()[0], sep="\\n")
        print([name for name in dir(tools) if name.startswith(("r", "w"))])
        print(tools.search("paying customers")[0].name)
        tools.refund(5, note=None)
    """)
    signature, doc, names, found, result = printed(call)
    assert signature.startswith("(amount: float") and doc == "Pay a customer back."
    assert (names, found, result) == ("['refund', 'run_python']", "refund", "{'text': 'paid 5'}")


def test_calls_run_side_by_side_by_map_and_by_await(rt, run, paid):
    rt.bank.answering.clear()
    with ThreadPoolExecutor() as threads:
        call = threads.submit(
            run,
            """
            import asyncio
            found = await asyncio.gather(*(tools.aio.refund(amount=n) for n in (1, 2)))
            found += tools.map("refund", [{"amount": n} for n in (3, 4, 5)])
            found += await asyncio.gather(tools.refund(amount=6))
            print(*(each["text"][-1] for each in found))
            """,
        )
        try:
            eventually(lambda: len(paid()) == 2)
        finally:
            rt.bank.answering.set()
    assert printed(call.result()) == ["1 2 3 4 5 6"]


def test_files_go_to_and_come_from_inner_calls(run):
    code = """
        copy = "open('out', 'wb').write(open('in', 'rb').read() * 2);"
        out = tools.run_python(code=copy, _files=["in"]).files["out"]
        print(out == bytes(range(256)) * 16384)
    """
    assert printed(run(code, files={"in": bytes(range(256)) * 8192})) == ["True"]


def test_a_forbidden_tool_raises_and_is_recorded_beneath_the_script(rt, run):
    attempts = (
        "tools.calculate(expression='1')",
        "tools.wire(amount=1)",
        "tools.run_script(code='1')",
    )
    call = run("".join(map(outcome_of, attempts)))
    assert printed(call) == ["OK", "UNKNOWN_TOOL", "DENIED"]
    intents = [record(rt, each.call_id).intent for each in call.inner_calls]
    assert [each.tool for each in intents] == ["calculate", "wire", "run_script"]
    assert {(i.parent_call_id, i.caller, i.trace_id) for i in intents} == {
        (call.call_id, "helpdesk", call.trace_id)
    }


def test_a_pattern_does_not_give_run_script(rt):
    wide = rt.client(token=token_for(rt, "wide"))
    assert wide.call("run_script", {"code": "1"}).outcome == "UNKNOWN_TOOL"
    assert wide.call("calculate", {"expression": "1"}).outcome == "OK"


def test_script_tools_narrows_and_never_widens(run):
    attempts = "tools.calculate('1')", "tools.call('refund', {'amount': 1})", "tools.wire(amount=1)"
    call = run("".join(map(outcome_of, attempts)), script_tools=["calc*", "wire"])
    assert printed(call) == ["OK", "UNKNOWN_TOOL", "UNKNOWN_TOOL"]


def test_a_rule_sees_that_a_call_came_from_a_script(rt, run):
    assert printed(run(outcome_of("tools.calculate(expression='13')"))) == ["DENIED"]
    assert rt.client(token=rt.token).call("calculate", {"expression": "13"}).outcome == "OK"


def test_each_inner_call_counts_against_the_callers_rate(rt):
    code = outcome_of("tools.calculate('1')") * 2
    call = rt.client(token=token_for(rt, "slow")).call("run_script", {"code": code})
    assert printed(call) == ["OK", "OVERLOADED"]


def test_a_script_cannot_say_who_it_is(run):
    call = run("""
        from toolcell_link import current_link
        for extra in {}, {"caller": "operator"}:
            ask = dict(op="call", tool="calculate", arguments={"expression": "1"}, **extra)
            print(current_link().ask(**ask)["outcome"])
    """)
    assert printed(call) == ["OK", "INVALID_ARGUMENTS"]


def test_the_number_of_calls_is_limited(run):
    call = run(outcome_of("tools.nothing()") * 14)
    assert printed(call) == ["UNKNOWN_TOOL"] * 12 + ["DENIED"] * 2
    assert len(call.inner_calls) == 12 and "scripts.max_calls" in call.notes[0]


def test_a_failed_script_says_which_calls_took_effect(run):
    call = run("tools.refund(amount=7, card='4111' + '2222'); 1 / 0")
    [line] = [line for line in call.error.splitlines() if line.startswith("- refund(")]
    assert call.outcome == "TOOL_ERROR" and line.endswith("): OK") and "41112222" not in line
    assert json.loads(line[len("- refund(") : -len("): OK")])["amount"] == 7


def test_cancelling_a_script_ends_its_calls(rt, run, paid):
    rt.bank.answering.clear()
    with ThreadPoolExecutor() as threads:
        call = threads.submit(run, "tools.refund(amount=1)", request_id="to-cancel")
        try:
            eventually(paid)
            rt.client(token=rt.token).cancel_call(request_id="to-cancel")
        finally:
            rt.bank.answering.set()
    [inner] = call.result().inner_calls
    assert call.result().outcome == "CANCELLED" and "refund" in call.result().error
    assert rt.client(token=rt.token).get_call(inner.call_id).outcome == "CANCELLED"


def test_a_timeout_ends_the_scripts_calls(rt, run):
    call = run("tools.run_python(code='import time; time.sleep(25)')", timeout=5)
    assert call.outcome == "TIMEOUT"
    assert rt.client(token=rt.token).get_call(call.inner_calls[0].call_id).outcome == "CANCELLED"


def test_in_a_workspace_state_lasts_and_a_call_that_needs_approval_is_withdrawn(rt, paid):
    with rt.client(token=rt.token).workspace(tool="run_python") as w:
        w.put("amount", b"3")
        printed(w.call("run_script", {"code": "r = tools.refund(float(open('amount').read()))"}))
        call = w.call("run_script", {"code": "print(r['text']); tools.refund(amount=99)"})
    assert (call.outcome, call.stdout, paid()) == ("TOOL_ERROR", b"paid 3\n", [3])
    assert b"Call refund directly" in call.stderr


@pytest.mark.integration
def test_fifty_scripts_at_once_finish_with_four_places(rt):
    client = rt.client(token=rt.token)

    def script(n):
        code = f"print(*tools.calculate(expression='{n} + 1000').values())"
        return printed(client.call("run_script", {"code": code}))[0]

    with ThreadPoolExecutor(50) as threads:
        answers = list(threads.map(script, range(50)))
    assert all(str(n + 1000) in answer for n, answer in enumerate(answers))


def test_a_workspace_keeps_its_variables_when_a_script_times_out_among_its_calls(rt):
    code = "kept = 1; tools.map('run_python', [{'code': 'import time; time.sleep(25)'}] * 2)"
    with rt.client(token=rt.token).workspace(tool="run_script") as w:
        assert w.call("run_script", {"code": code}, timeout=4).outcome == "TIMEOUT"
        call = w.call("run_script", {"code": "print(kept, tools.calculate('1 + 1')['value'])"})
    assert printed(call) == ["1 2"]
