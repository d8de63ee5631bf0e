import tomllib
from types import SimpleNamespace

import pytest

from tests.policy.shop import write_shop
from toolcell.v1 import tool_pb2
from toolcell_runtime import contracts
from toolcell_runtime.catalog.config import CatalogConfig, Pin
from toolcell_runtime.catalog.grants import granted, wanted
from toolcell_runtime.catalog.pins import differences, snapshot, write_pin
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.core.limits import Limits

PIN = Pin(image="sha256:i", contract="c", code="d")


def contract(name="t", **needs):
    return SimpleNamespace(name=name, digest="c", options=tool_pb2.ToolOptions(needs=needs))


def serve(grants, *, built_in=False, defaults=None, **needs):
    config = CatalogConfig(grants=grants, limits=defaults or Limits())
    return granted(contract(**needs), config, built_in=built_in)


def test_a_tool_with_no_grant_gets_nothing():
    grant, limits = serve({})
    assert not (grant.hosts or grant.upstreams or grant.secrets or grant.folders or grant.retries)
    assert limits == Limits()


def test_the_lines_shown_for_a_missing_grant_are_enough_and_keep_what_was_granted():
    needs = {
        "hosts": ["API.example.com:443", "a.old.org:443"],
        "upstreams": ["u"],
        "secrets": ["s"],
        "folders": ["f"],
        "limits": {"memory_mib": 1024, "processes": 1, "time_seconds": 5},
    }
    with pytest.raises(SetupError) as refused:
        serve({"t": {"hosts": ["*.old.org:443"], "pin": False}}, **needs)
    lines = tomllib.loads(str(refused.value).partition("\n\n")[2])["grants"]["t"]
    grant, limits = serve({"t": lines | {"pin": False}}, **needs)
    assert grant.hosts == ("*.old.org:443", "api.example.com:443")
    assert limits == Limits(memory_mib=1024)


@pytest.mark.parametrize(
    "needs",
    [
        {"folders": ['a = "/"\nfolders.b']},
        {"secrets": ['a"]\nhosts = ["evil.com:443']},
        {"hosts": ["a.com:443\x1b[2K"]},
        {"limits": {"time_seconds": float("nan")}},
        {"limits": {"cpus": 1e9}},
    ],
)
def test_an_author_cannot_write_lines_for_the_operator_to_paste(needs):
    with pytest.raises(SetupError, match="no grant can give") as refused:
        serve({}, **needs)
    assert str(refused.value).isprintable()


def test_a_grants_limits_change_only_the_keys_written():
    grants = {"t": {"limits": {"cpus": 2}, "pin": False}}
    assert serve(grants, defaults=Limits(memory_mib=64))[1] == Limits(memory_mib=64, cpus=2)


def test_a_grant_needs_a_pin_unless_the_tool_is_built_in_or_declared_ones_own():
    with pytest.raises(SetupError, match="toolcell accept t"):
        serve({"t": {"retries": 1}})
    assert serve({"t": {"retries": 1}}, built_in=True)[0].retries == 1
    assert serve({"t": {"retries": 1, "pin": False}})[0].retries == 1


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("shop.proto", "sensitive) = true", "sensitive) = false"),
        ("shop.py", "paid", "kept"),
        ("requirements.txt", "", "leftpad==1.0"),
        ("Dockerfile", "", "FROM debian\nRUN echo surprise"),
    ],
)
def test_the_review_shows_a_change_in_any_file_that_counts(tmp_path, name, old, new):
    shop = write_shop(tmp_path)

    def version():
        tool = contracts.load([shop], tmp_path / "cache").contracts[0]
        return snapshot(tool)

    before, file = version(), shop / name
    file.write_text(file.read_text().replace(old, new) if old else new)
    [(_, difference)] = differences(before, version())
    added = [line for line in difference.splitlines() if line.startswith("+")]
    assert new.splitlines()[-1] in added[-1]


def test_a_toolkit_tool_is_wanted_once_it_has_a_grant():
    config = CatalogConfig(grants={"read_file": {}})
    names = ["calculate", "run_python", "read_file", "send_email"]
    assert [n for n in names if not wanted(contract(n), config, built_in=True)] == ["send_email"]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "# why\ntool_folders = ['x'] # these",
        "# why\n[grants.t] # ours\nretries = 1 # twice\n\n# next\n[limits]\ncpus = 2\n",
        "\ufeff# why\r\n[grants.t]\r\nretries = 1\r\n",
        "[grants.t]\npin = false # for now\n",
        "[grants.t.pin] # old\nimage = 'a'\ncontract = 'b'\ncode = 'c'\n[limits]\ncpus = 2\n",
        "[grants.t.limits] # big\ncpus = 2\n",
        "[grants.t]\nlimits.cpus = 2\nfolders.a = 'b'\n[grants.t.environment]\nA = 'b'\n",
        "[grants.a] # first\n[limits]\ncpus = 2\n[grants.t]\nretries = 1\n[grants.b]\n",
        "[grants.a] # first\n[limits]\ncpus = 2\n[grants.b]\n",
        "grants.t.retries = 1 # dotted\nqueue.size = 2\n",
        "grants.a.retries = 1 # dotted\ntool_folders = []\n",
        "grants.t.retries = 1\ngrants.t.min_warm = 1\ngrants.a.retries = 1\n",
        "grants = { a = { retries = 1 } } # inline\n",
        "[grants]\nt = { retries = 1 } # inline\n",
    ],
)
def test_writing_a_pin_changes_nothing_else(tmp_path, text):
    real, link = tmp_path / "real.toml", tmp_path / "toolcell.toml"
    real.write_bytes(text.encode())
    real.chmod(0o640)
    link.symlink_to(real)
    write_pin(link, "t", PIN)
    written = real.read_bytes().decode("utf-8-sig")
    expected = tomllib.loads(text.lstrip("\ufeff"))
    expected.setdefault("grants", {}).setdefault("t", {})["pin"] = PIN.model_dump()
    assert tomllib.loads(written) == expected
    assert all(line.partition("#")[2] in written for line in text.splitlines())
    assert written.count("\r\n") == (written.count("\n") if "\r" in text else 0)
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o640
