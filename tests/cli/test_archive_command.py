"""`toolcell audit archive` against a real runtime."""

import json
import stat

import pytest

import toolcell
from tests.actions import token_for
from tests.cli.test_audit_command import succeed
from tests.harness import Site, serving
from tests.store.small_disk import fill, small_disk

CONFIG = """
[sandbox]
warm = 1
[store]
checkpoint_file = "checkpoints.jsonl"
[roles.auditor]
rights = ["audit"]
[callers.auditor]
role = "auditor"
"""
COPY = {"command": "cp in.txt out.txt; echo copied"}


@pytest.fixture(scope="module")
def rt(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("archive"), CONFIG) as rt:
        rt.maria = rt.client(end_user="maria")
        rt.call = rt.maria.call("run_shell", COPY, files={"in.txt": b"text"}, request_id="once")
        yield rt


def test_nothing_is_archived_without_consent_the_right_and_room_for_a_new_file(rt, tmp_path):
    def refused(path, *options, **how):
        done = rt.cli("audit", "archive", "--before", "0s", "-o", path, *options, **how)
        assert done.returncode == 1 and "Traceback" not in done.stderr
        return done.stderr

    (taken := tmp_path / "taken").write_text("mine")
    assert "exists" in refused(taken, "--yes") and taken.read_text() == "mine"
    assert "Aborted" in refused(tmp_path / "new", input="n\n")
    auditor = {"TOOLCELL_TOKEN": token_for(rt, "auditor")}
    assert "RIGHT_OPERATE" in refused(tmp_path / "new", "--yes", env=auditor)
    with small_disk(tmp_path / "disk") as disk:
        filler = fill(disk)
        assert "No space left on device. Nothing was archived" in refused(disk / "new", "--yes")
        assert list(disk.iterdir()) == [filler]
    assert sorted(each.name for each in tmp_path.iterdir()) == ["disk", "taken"]
    assert rt.maria.get_call(rt.call.call_id).outcome == "OK"


def test_archive_verify_both_parts_and_read_a_call_back(rt, tmp_path):
    file, auditor = tmp_path / "old.jsonl", Site(tmp_path / "auditor")
    done = rt.cli("audit", "archive", "--before", "0s", "-o", file, input="y\n")
    assert "is archive 1" in done.stdout and stat.S_IMODE(file.stat().st_mode) == 0o600
    with pytest.raises(toolcell.RpcError, match="is in archive 1") as repeat:
        rt.maria.call("run_shell", COPY, files={"in.txt": b"text"}, request_id="once")
    assert repeat.value.code.name == "ALREADY_EXISTS"
    assert rt.maria.call("run_shell", {"command": "true"}, request_id="new").outcome == "OK"

    assert "Not checked: the entries before" in succeed(rt, "verify")
    together = succeed(rt, "verify", "--archive", tmp_path)
    assert "Intact" in together and "the entries before" not in together
    (key := tmp_path / "key.pem").write_text(succeed(rt, "public-key"))
    assert "It is archive 1" in succeed(auditor, "verify", file, "--public-key", key)

    [record] = json.loads(succeed(rt, "list", "--archive", file, "--end-user", "Maria", "--json"))
    assert record["intent"]["call_id"] == rt.call.call_id
    text = succeed(rt, "show", rt.call.call_id, "--archive", file, "--save", tmp_path / "files")
    assert all(part in text for part in ("maria", "cp in.txt", "| copied", "grant"))
    for name in ("sent/in.txt", "returned/out.txt"):
        assert (tmp_path / "files" / name).read_bytes() == b"text"

    file.write_bytes(file.read_bytes().replace(b'"run_shell"', b'"calculate"'))
    failed = rt.cli("audit", "verify", "--archive", file)
    assert failed.returncode == 1 and str(file) in failed.stdout
