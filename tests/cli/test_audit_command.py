"""`toolcell audit` against a real runtime."""

import json
import os
import shutil
import sqlite3
import stat
from contextlib import closing

import grpc
import pytest

import toolcell
from tests.harness import Site, serving
from tests.store.small_disk import fill, small_disk

CONFIG = '[sandbox]\nwarm = 1\n[store]\ncheckpoint_file = "checkpoints.jsonl"\n'
HOSTILE = "\x1b[2Jx\noutcome       OK"


@pytest.fixture(scope="module")
def rt(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("audit"), CONFIG) as rt:
        rt.good = rt.client().call("run_python", {"code": "print('\\x1b[2J', 6 * 7)"})
        rt.unknown = rt.client(end_user="eve").call(HOSTILE, {})
        yield rt


def succeed(site, *args):
    done = site.cli("audit", *args)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_list_filters_calls_and_prints_one_plain_row_for_each(rt):
    table = succeed(rt, "list", "--since", "1h")
    assert "\x1b" not in table and len(table.splitlines()) == 3 and "UNKNOWN_TOOL" in table
    [record] = json.loads(succeed(rt, "list", "--outcome", "ok", "--caller", "local", "--json"))
    intent = record["intent"]
    assert (intent["call_id"], intent["trace_id"]) == (rt.good.call_id, rt.good.trace_id)
    assert intent["image"] and intent["limits"] and record["outcome"]["usage"]


@pytest.mark.parametrize("option", [("--since", "soon"), ("--outcome", "fine"), ("--caller", "")])
def test_a_bad_filter_is_refused_by_name(option, rt):
    done = rt.cli("audit", "list", *option)
    assert done.returncode == 2 and option[0] in done.stderr


def test_show_gives_the_whole_record_as_plain_text(rt):
    text = succeed(rt, "show", rt.good.call_id)
    assert "\x1b" not in text and all(part in text for part in ("6 * 7", " 42", "ALLOW", "grant"))
    forged = succeed(rt, "show", rt.unknown.call_id).splitlines()
    assert [line.split() for line in forged if line.startswith("outcome")] == [
        ["outcome", "UNKNOWN_TOOL"]
    ]


def test_an_export_verifies_on_another_machine_with_the_public_key_alone(rt, tmp_path):
    auditor = Site(tmp_path)
    (tmp_path / "key.pem").write_text(succeed(rt, "public-key"))
    succeed(rt, "export", "--bodies", "-o", tmp_path / "all.jsonl")
    (tmp_path / "eve.jsonl").write_text(succeed(rt, "export", "--end-user", "eve"))
    (tmp_path / "kept.jsonl").write_text(succeed(rt, "checkpoint"))
    assert stat.S_IMODE((tmp_path / "all.jsonl").stat().st_mode) == 0o600

    options = ["--public-key", "key.pem", "--checkpoints", "kept.jsonl", "--require-covered"]
    assert "Intact" in succeed(auditor, "verify", "all.jsonl", *options)
    assert "Intact" in succeed(auditor, "verify", "eve.jsonl", "--filtered", *options)
    withheld = auditor.cli("audit", "verify", "eve.jsonl", *options)
    assert withheld.returncode == 1 and "2 entries are withheld" in withheld.stdout
    (tmp_path / "kept.jsonl").write_text("")
    emptied = auditor.cli("audit", "verify", "all.jsonl", *options[:-1])
    assert emptied.returncode == 1 and "hold none" in emptied.stdout


def test_a_live_backup_verifies_and_serves_until_it_is_edited(rt, tmp_path):
    succeed(rt, "backup", tmp_path / "copy", "--with-keys")
    assert rt.cli("audit", "backup", tmp_path / "copy").returncode == 1
    assert json.loads(succeed(rt, "verify", tmp_path / "copy", "--json"))["bodies"] == 4
    restored = Site(tmp_path, home=shutil.copytree(tmp_path / "copy", tmp_path / "home"))
    assert "6 * 7" in succeed(restored, "show", rt.good.call_id)

    with closing(sqlite3.connect(tmp_path / "copy/toolcell.db")) as db, db:
        [(entry,)] = db.execute("SELECT entry FROM calls WHERE end_user <> ''")
        db.execute(
            "UPDATE entries SET data = replace(data, 'local', 'other') WHERE id = ?", [entry]
        )
    done = rt.cli("audit", "verify", tmp_path / "copy")
    assert done.returncode == 1
    assert f"FAILED  chain {rt.instance_id}, entry {entry % 2**40}: " in done.stdout


def test_a_runtime_on_a_full_disk_refuses_calls_and_recovers(tmp_path):
    with small_disk(tmp_path / "disk") as disk:
        config = f'{CONFIG}url = "sqlite:///{disk}/toolcell.db"'
        with serving(tmp_path, config) as rt:
            client = rt.client()
            # Larger than the part of SQLite's log that is allocated already.
            arguments = {"code": f"print(42) # {os.urandom(1 << 20).hex()}"}
            filler = fill(disk)
            with pytest.raises(toolcell.RpcError) as refused:
                client.call("run_python", arguments, request_id="once")
            assert refused.value.code == grpc.StatusCode.UNAVAILABLE and "is full" in rt.log()
            filler.unlink()
            assert client.call("run_python", arguments, request_id="once").stdout == b"42\n"
        succeed(rt, "rotate-key", "signing")
        assert len(json.loads(succeed(rt, "list", "--json"))) == 1
        assert "key.signing" in succeed(rt, "events", "-n", "5")
        succeed(rt, "verify", "--require-covered")
