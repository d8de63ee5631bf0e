"""Each change to an export is put to our verifier, and to one written from the format's page."""

import asyncio
import base64
import json
import shutil
from dataclasses import dataclass
from hashlib import sha256

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.store import independent_verifier
from tests.store.calls import ODD, Site, exported, first_problem, run
from toolcell.v1.record_pb2 import Entry
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.store.database import chain
from toolcell_runtime.store.verification.sources import verify_export

ENTRIES = 14


@dataclass
class Export:
    site: Site
    chain: str
    text: str

    def lines(self):
        """The lines, and the index of the first chain's entry 5."""
        lines = [json.loads(line) for line in self.text.splitlines()]
        entry = (self.chain, 5, "entry")
        places = [(line.get("chain"), line.get("sequence"), line["type"]) for line in lines]
        return lines, places.index(entry)

    def ours(self, data):
        path = self.site.home / "changed.jsonl"
        path.write_bytes(data)
        return verify_export(path, self.site.public_keys, [self.site.outside])

    def theirs(self, text):
        keys = (self.site.home / "keys/public.pem").read_text()
        return independent_verifier.verify(text, self.site.outside.read_text(), keys)


@pytest.fixture(scope="module")
def export(tmp_path_factory, migrated_file):
    site = Site(tmp_path_factory.mktemp("export"), "")
    shutil.copy(migrated_file, site.home / "toolcell.db")

    async def make():
        async with site.open() as first, site.open() as second:
            for caller in ("ada", "bob", ODD):
                await run(first, caller=caller)
                await run(second, caller=caller)
            await first.checkpoints.publish()
            await exported(second, site.home / "bob.jsonl", caller="bob")
            path = await exported(second, site.home / "all.jsonl", bodies=True)
            return Export(site, first.instance_id, path.read_text())

    return asyncio.run(make())


def edit(lines, at):
    data = base64.b64decode(lines[at]["data"]).replace(b"bob", b"eve")
    lines[at]["data"] = base64.b64encode(data).decode()
    lines[at]["view"]["intent"]["caller"] = "eve"


def swap_body(lines, at):
    lines[at]["body"] = lines[at - 2]["body"]


def delete(lines, at):
    del lines[at]


def reorder(lines, at):
    lines[at], lines[at + 1] = lines[at + 1], lines[at]


def cut_tail(lines, at, first=5):
    chain = lines[at]["chain"]
    lines[:] = [x for x in lines if x.get("chain") != chain or x["sequence"] < first]


def delete_chain(lines, at):
    cut_tail(lines, at, first=1)


def dump(lines):
    return "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)


def test_an_export_verifies_with_the_public_key_alone(export):
    report = export.ours(export.text.encode())
    assert (report.problems, report.covered, report.bodies) == ([], ENTRIES, 12)
    assert export.theirs(export.text) == ENTRIES
    assert export.text.isascii()


def test_a_filtered_export_verifies_and_holds_nobody_elses_calls(export):
    text = (export.site.home / "bob.jsonl").read_text()
    report = export.ours(text.encode())
    assert (report.problems, report.entries, report.withheld) == ([], ENTRIES, 8)
    assert export.theirs(text) == ENTRIES
    views = [json.loads(line).get("view", {}) for line in text.splitlines()]
    assert [view["intent"]["caller"] for view in views if "intent" in view] == ["bob", "bob"]
    assert '"body"' not in text


@pytest.mark.parametrize("change", [edit, swap_body, delete, reorder, cut_tail, delete_chain])
def test_both_verifiers_name_the_first_bad_entry(change, export):
    lines, at = export.lines()
    change(lines, at)
    expected = export.chain, 1 if change is delete_chain else 5
    assert first_problem(export.ours(dump(lines).encode())) == expected
    with pytest.raises(independent_verifier.Bad) as raised:
        export.theirs(dump(lines))
    assert raised.value.args == expected


@pytest.mark.parametrize(
    "view", [lambda x: x["view"]["intent"], lambda x: x["body"]["view"]["request"]]
)
def test_a_view_that_lies_about_its_data_is_named(view, export):
    lines, at = export.lines()
    view(lines[at])["tool"] = "harmless"
    assert first_problem(export.ours(dump(lines).encode())) == (export.chain, 5)


def test_an_export_saved_with_a_bom_crlf_and_blank_lines_verifies(export):
    report = export.ours(export.text.replace("\n", "\r\n\r\n").encode("utf-8-sig"))
    assert (report.problems, report.entries) == ([], ENTRIES)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        ('{"type":"end"}'.encode("utf-16"), "UTF-8"),
        (b'{"type":"ledger","format":4,"store":"00","filter":{}}', "Upgrade"),
    ],
)
def test_a_file_that_is_no_export_gets_its_cause(data, cause, export):
    with pytest.raises(SetupError, match=cause):
        export.ours(data)


@settings(max_examples=150, deadline=None)
@given(st.floats(0, 1, exclude_max=True), st.integers(0, 2000), st.binary(max_size=4))
def test_damage_anywhere_is_reported_unless_it_changes_nothing(export, where, dropped, added):
    whole = export.text.encode()
    at = int(where * len(whole))
    damaged = whole[:at] + added + whole[at + dropped :]
    try:
        report = export.ours(damaged)
    except SetupError:
        return
    if not report.problems:
        views = [json.loads(line).get("view") for line in damaged.splitlines() if line.strip()]
        assert list(filter(None, views)) == [x["view"] for x in export.lines()[0] if "view" in x]


def test_a_later_releases_entry_asks_for_an_upgrade_and_is_not_called_changed(export):
    data = Entry(chain="ab", sequence=1).SerializeToString() + b"\xf8\x07\x01"
    digest = chain.link(chain.START.hash, sha256(data).digest()).hex()
    entry = {"type": "entry", "chain": "ab", "sequence": 1, "hash": digest}
    entry |= {"data": base64.b64encode(data).decode(), "view": {"chain": "ab", "later": True}}
    lines, _ = export.lines()
    report = export.ours("\n".join(map(json.dumps, [*lines[:-1], entry, lines[-1]])).encode())
    [newer] = [each for each in report.problems if each.chain]
    assert "Upgrade Toolcell" in newer.reason
