"""Sensitive values stay hidden, and cannot be used to hide anything else."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.store.calls import asking, ended
from toolcell.v1 import audit_pb2
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.server.grpc.audit import Audit
from toolcell_runtime.store.ledger.redaction import Redactor

CARD = "4111111111111111"
HIDDEN = "[redacted]"


def redacted(arguments, **outcome):
    intent, body = asking(arguments, [f"/{name}" for name in ("pin", "card") if name in arguments])
    redactor = Redactor(body, ended(intent, **outcome))
    return json.loads(redactor.request().request.arguments_json), redactor.call()


@pytest.mark.parametrize(
    ("secret", "text", "expected"),
    [
        (0, "HTTP 503, exit code 0", None),
        ("", "HTTP 503", None),
        (" ", "HTTP 503", None),
        (5, "HTTP 503 after 1.5 s or 5.25 s", None),
        ("a", "bank unavailable", None),
        ("redacted", f"bad {HIDDEN}", None),
        (5, "wrong pin 5.", f"wrong pin {HIDDEN}."),
        (123, "pin0123, a%20123, 123.0", f"pin{HIDDEN}, a%20{HIDDEN}, {HIDDEN}.0"),
        ("abc", r"'x\nabc' abc", rf"'x\n{HIDDEN}' {HIDDEN}"),
        (CARD, f"99{CARD}99", f"99{HIDDEN}99"),
    ],
)
def test_an_error_loses_the_secret_and_nothing_else(secret, text, expected):
    _, call = redacted({"pin": secret}, error=text)
    assert call.error == (expected or text)


@pytest.mark.parametrize("card", ["41", "4", "amount", "note", '"', ",", "e", "pay eve 41", "null"])
def test_a_sensitive_argument_hides_no_other(card):
    ordinary = {"amount": 41, "note": "pay eve 41", "more": {"note": [None, True]}}
    result = {"amount": 41.0, "note": "pay eve 41", "receipt": "f41e4"}
    shown, call = redacted(ordinary | {"card": card}, result_json=json.dumps(result))
    assert shown == ordinary | {"card": HIDDEN}
    assert json.loads(call.result_json) == result


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.text(min_size=1), st.integers(), st.data())
def test_no_choice_of_secrets_changes_a_number_or_blanks_a_text(note, amount, data):
    start = data.draw(st.integers(0, len(note)))
    shown, _ = redacted({"amount": amount, "note": note, "pin": amount, "card": note[start:]})
    assert (shown["amount"], shown["pin"], shown["card"]) == (amount, HIDDEN, HIDDEN)
    assert shown["note"] == note or shown["note"].replace(HIDDEN, "").strip()


def test_a_result_that_repeats_a_secret_loses_only_that():
    result = {"pin": 4321, "total": 43210, "by_card": {CARD: 1, "4321": 2}, "text": f"to {CARD}"}
    _, call = redacted({"pin": 4321, "card": CARD}, result_json=json.dumps(result))
    assert json.loads(call.result_json) == {
        "pin": HIDDEN,
        "total": 43210,
        "by_card": {HIDDEN: 1, f"{HIDDEN} (2)": 2},
        "text": f"to {HIDDEN}",
    }


def test_an_odd_file_name_hides_no_other():
    names = ["a\U000f0000b", "report.txt", f"{CARD}.txt"]
    _, call = redacted({"card": CARD}, files=[{"path": name} for name in names])
    assert [file.path for file in call.files] == [*names[:2], f"{HIDDEN}.txt"]


def test_a_great_many_secrets_hide_no_other_argument():
    ordinary = {"amount": 41, "note": "x" * 100_000}
    shown, _ = redacted(ordinary | {"card": [f"card-{n}" for n in range(2000)]})
    assert shown == ordinary | {"card": HIDDEN}


async def test_an_auditor_can_ask_for_a_masked_argument_and_that_is_recorded(store):
    intent, body = asking(
        {"note": "pay mallory", "card": "mallory", "pin": 4321}, ["/card", "/pin"]
    )
    await store.ledger.settle(intent, body, ended(intent))

    async def ask(unmask):
        request = audit_pb2.GetRecordRequest(call_id=intent.call_id, unmask=unmask)
        answer = await Audit(store.audit).GetRecord(request, Caller("operator", host_user="grace"))
        arguments = json.loads(answer.request.request.arguments_json)
        assert (arguments["card"], arguments["pin"]) == (HIDDEN, HIDDEN)
        events = await Audit(store.audit).ListEvents(audit_pb2.ListEventsRequest(), None)
        asked = [e.event.actor for e in events.entries if e.event.kind == "arguments.unmasked"]
        return arguments["note"], answer.masked, asked

    assert await ask(False) == (f"pay {HIDDEN}", True, [])
    assert await ask(True) == ("pay mallory", False, ["operator (grace)"])
