import json
import re
from datetime import datetime
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest

import toolcell_runtime
from toolcell.v1.record_pb2 import Entry
from toolcell_cli.audit import filters, sentences
from toolcell_cli.console import clock
from toolcell_cli.output import utc_time

DETAILS = {
    "key": "k",
    "value": {"caller": "ana", "expire_unix_nano": 10**18, "replaced_by": "j", "reason": "why"},
    "name": "review",
    "tools": {"a": []},
    "counts": {"send_email DENIED": 4000},
    "pseudonyms": ["person-1"],
    "signs": ["a chain is short"],
    "connections": [{"host": "a.example"}],
    "keep_tokens": False,
    **dict.fromkeys(("number", "entries", "before", "wrote", "found"), 7),
    **dict.fromkeys(("file", "call_id", "instance", "tool", "workspace_id", "snapshot_id"), "x"),
}


def said(kind, details):
    text = details if isinstance(details, str) else json.dumps(details)
    return sentences.sentence(Entry(event={"kind": kind, "details_json": text}), utc_time)


@pytest.mark.parametrize("kind", sentences.SENTENCES)
def test_each_kind_has_a_sentence_and_survives_other_details(kind):
    assert "key is k" not in said(kind, DETAILS)
    for odd in ({}, dict.fromkeys(DETAILS), dict.fromkeys(DETAILS, 1e300), "[1]", "{", "[" * 9999):
        assert 0 < len(said(kind, odd)) <= sentences.MAX_LENGTH + 1


def test_every_kind_that_the_runtime_names_has_a_sentence():
    source = "".join(p.read_text() for p in Path(toolcell_runtime.__file__).parent.rglob("*.py"))
    named = re.findall(r'(?:record|append)_event\(\s*(?:db, )?"([a-z_.]+)"', source)
    assert len(named) > 3
    assert set(named) <= sentences.SENTENCES.keys()


def test_known_and_unknown_kinds_are_readable():
    expires = "Token k was created for ana. It expires at 2001-09-09T01:46:40Z."
    assert said("token.put", DETAILS) == expires
    assert said("rocket.lifted_off", {"pad": "{0}"}) == "Rocket lifted off: pad is {0}."


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("250ms", 0.25), (" 2 S", 2), (".5s", 0.5), ("1.5min", 90), ("2", None), ("-1s", None)],
)
def test_a_length_of_time_needs_its_unit(text, seconds):
    assert filters.to_seconds(text) == seconds


def test_yesterday_is_the_viewers_whole_day_when_the_clocks_change(monkeypatch):
    class AfterSpringForward(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime(2027, 3, 29, 0, 30, tzinfo=ZoneInfo("Europe/Berlin")).astimezone(tz)

    monkeypatch.setattr(filters, "datetime", AfterSpringForward)
    berlin, utc = (
        clock.period(clock.Clock(zone), "yesterday", "", "", "")
        for zone in ("europe/berlin", "UTC")
    )
    assert [*map(utc_time, (berlin.since, berlin.until, utc.since))] == [
        "2027-03-27T23:00:00Z",
        "2027-03-28T22:00:00Z",
        "2027-03-27T00:00:00Z",
    ]
