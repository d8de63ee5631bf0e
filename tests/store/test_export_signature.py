"""Edits to an export that leave its chains whole, so that only its signature shows them."""

import asyncio
import json
import shutil
from base64 import b64decode
from hashlib import sha256
from pathlib import Path

import pytest
from click.testing import CliRunner

from tests.store.calls import Site, exported, run
from tests.store.test_verify_export import dump
from toolcell_cli.audit.verify import verify
from toolcell_runtime.store.verification.sources import verify_export

FORMAT_1 = Path(__file__).with_name("exports") / "format-1"


@pytest.fixture(scope="module")
def site(tmp_path_factory, migrated_file):
    site = Site(tmp_path_factory.mktemp("signed"), "")
    shutil.copy(migrated_file, site.home / "toolcell.db")

    async def make():
        async with site.open() as store:
            await run(store)
        async with site.open() as store:
            await run(store, arguments={"note": "x", "pin": 4321}, sensitive=["/pin"])
            await exported(store, site.home / "export.jsonl", bodies=True)

    asyncio.run(make())
    return site


def first(lines, key):
    return next(line for line in lines if key in line)


def edit_redacted_body(lines):
    first(lines, "redacted_body")["redacted_body"]["request"]["arguments_json"] = '{"note":"y"}'


def replace_body_with_a_redacted_one(lines):
    line = first(lines, "body")
    line["redacted_body"] = line.pop("body")["view"]


def drop_body(lines):
    del first(lines, "body")["body"]


def withhold_entry(lines):
    line = first(lines, "body")
    del line["body"], line["view"]
    line |= {"type": "withheld", "digest": sha256(b64decode(line.pop("data"))).hexdigest()}


def drop_newest_chain(lines):
    newest = lines[-2]["chain"]
    lines[:] = [line for line in lines if line.get("chain") != newest]


def drop_checkpoints(lines):
    lines[:] = [line for line in lines if line["type"] != "checkpoint"]


def edit_filter(lines):
    lines[0]["filter"] = {"caller": "ada"}


def edit_time(lines):
    lines[-1]["time"] += 1


def drop_signature(lines):
    lines[-1] = {"type": "end"}


def pose_as_format_1(lines):
    lines[0]["format"] = 1
    drop_signature(lines)


def verified(site, change):
    lines = [json.loads(line) for line in (site.home / "export.jsonl").read_text().splitlines()]
    change(lines)
    (site.home / "changed.jsonl").write_text(dump(lines))
    return verify_export(site.home / "changed.jsonl", site.public_keys)


def test_all_that_an_unchanged_export_shows_is_checked(site):
    report = verified(site, lambda lines: None)
    assert (report.problems, report.not_checked) == ([], [])
    assert (report.bodies, report.redacted_bodies, report.unchecked_bodies) == (2, 2, 0)


@pytest.mark.parametrize(
    "change",
    [
        edit_redacted_body,
        replace_body_with_a_redacted_one,
        drop_body,
        withhold_entry,
        drop_newest_chain,
        drop_checkpoints,
        edit_filter,
        edit_time,
        drop_signature,
        pose_as_format_1,
    ],
)
def test_an_edit_outside_the_chains_is_found(change, site):
    [problem] = verified(site, change).problems
    assert "signature" in problem.reason


def test_an_export_of_format_1_verifies_and_is_not_called_intact():
    arguments = [FORMAT_1 / "export.jsonl", "--public-key", FORMAT_1 / "public.pem"]
    done = CliRunner().invoke(verify, list(map(str, arguments)))
    assert done.exit_code == 0 and done.output.startswith("Partly checked:")
    assert "3 bodies NOT checked" in done.output and "format 1" in done.output
