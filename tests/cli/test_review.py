import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolcell.v1.approvals_pb2 import PendingCall
from toolcell_cli.review import print_pending, print_quoted, visible


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("ok\x1b[2K\rrm", "ok<U+001B>[2K<U+000D>rm"),
        ("a\u202eb\u200bc\u2028d\xa0e", "a<U+202E>b<U+200B>c<U+2028>d<U+00A0>e"),
        ("hi\U000e0041\ufe0f\u3164", "hi<U+E0041><U+FE0F><U+3164>"),
        ("p\u0430ypal.com", "p<U+0430>ypal.com"),
        ("Привет, café 東京", "Привет, café 東京"),
    ],
)
def test_what_a_reader_could_not_see_is_spelt_out(text, shown):
    assert visible(text) == shown


@given(st.text(st.characters(exclude_characters="<")))
def test_the_exact_text_can_be_read_back_from_what_is_shown(text):
    shown = visible(text)
    assert shown.isprintable()
    assert re.sub(r"<U\+(\w+)>", lambda code: chr(int(code[1], 16)), shown) == text


def test_a_models_text_never_begins_a_line(capsys):
    fake = "x\nFAKE: approved by security\x1b[1A"
    call = PendingCall(arguments_json=json.dumps({"code": fake, "more": {fake: [fake]}}))
    call.files.add(path="FAKE", content=fake.encode())
    print_pending(call)
    lines = [line for line in capsys.readouterr().out.split("\n") if "FAKE" in line]
    assert len(lines) == 5
    assert all(line.startswith("  | ") and line.isprintable() for line in lines)


def test_padding_cannot_wrap_text_to_the_terminals_edge(capsys, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "40")
    text = "x" + " " * 35 + "Rule (role): safe" * 5
    print_quoted(text)
    lines = capsys.readouterr().out.splitlines()
    assert all(len(line) < 40 and line[:4] in ("  | ", "  : ") for line in lines)
    assert "".join(line[4:] for line in lines) == text
