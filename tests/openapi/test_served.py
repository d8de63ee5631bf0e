"""An imported API, from the command to a server on loopback, through a real runtime."""

import json
import tomllib
from pathlib import Path

import pytest

from tests.actions import approve
from tests.egress.servers import http_server, reply
from tests.harness import Site, eventually

PETS = Path(__file__).with_name("pets.yaml")
KEY = "key-6f1d0c9e77"
JSON = {"Content_Type": "application/json"}
ALL_BYTES = bytes(range(256))


def add(site, *options, document=PETS, url="http://127.0.0.1:1", **how):
    return site.cli("add", "openapi", "pets", document, "--url", url, *options, **how)


@pytest.fixture(scope="module")
def server():
    with http_server() as server:
        yield server


@pytest.fixture(scope="module")
def rt(tmp_path_factory, server):
    site = Site(tmp_path_factory.mktemp("pets"), "[sandbox]\nwarm = 2\n")
    added = add(site, "--secret-env", "KEY", "--yes", url=server.url, env={"KEY": KEY})
    assert added.returncode == 0, added.stderr
    assert "Skipped pets_trace_photo: the broker does not pass TRACE" in added.stderr
    assert KEY not in added.stdout + site.config.read_text()
    site.start()
    yield site
    site.stop()


def test_the_folder_passes_check(rt):
    checked = rt.cli("check")
    assert checked.returncode == 0, checked.stdout


def test_a_read_runs_at_once_with_the_key_and_the_trace(rt, server):
    pets = [{"id": 2**53 + 1, "name": KEY, "ownerId": None, "undocumented": [1]}]
    server.routes["/v1/pets"] = reply(pets, **JSON)
    call = rt.client().call("pets_list_pets", {"tag": ["a b", "c&d"], "X-Shop": "Oslo"})
    assert call.result["body"] == [pets[0] | {"name": "[secret]"}]
    seen = server.requests[-1]
    assert seen.target == "/v1/pets?tag=a%20b&tag=c%26d"
    assert (seen.headers["X-Api-Key"], seen.headers["X-Shop"]) == (KEY, "Oslo")
    assert call.trace_id in seen.headers["traceparent"]
    assert eventually(lambda: "GET /pets" in rt.cli("trace", call.trace_id).stdout)


def test_a_write_waits_for_approval_and_sends_exactly_its_body(rt, server):
    server.routes["/v1/pets"] = reply({"id": "not a number"}, 201, **JSON)
    body = {
        "name": "Rex",
        "neutered": "no",
        "ownerId": None,
        "mother": {"name": "Ida"},
        "weight": 3,
    }
    client, before = rt.client(), len(server.requests)
    call = client.call("pets_create_pet", {"body": body})
    assert (call.outcome, len(server.requests)) == ("PENDING_APPROVAL", before)
    approve(rt, call.call_id, wait=True)
    assert json.loads(server.requests[-1].body) == body
    assert client.get_call(call.call_id).result["text"] == '{"id": "not a number"}'
    assert client.call("pets_create_pet", {"body": {"name": ""}}).outcome == "INVALID_ARGUMENTS"


def test_bytes_go_both_ways_as_files(rt, server):
    server.routes["/v1/pets/7/photo"] = reply(ALL_BYTES, Content_Type="image/png")
    client = rt.client()
    call = client.call("pets_get_photo", {"petId": "7"})
    assert call.files[call.result["file"]] == ALL_BYTES
    arguments = {"petId": "7", "body": {"path": "a.png"}}
    approve(
        rt, client.call("pets_set_photo", arguments, files={"a.png": ALL_BYTES}).call_id, wait=True
    )
    assert (server.requests[-1].method, server.requests[-1].body) == ("PUT", ALL_BYTES)


@pytest.mark.parametrize(
    ("tool", "arguments", "cause"),
    [
        ("pets_get_photo", {"petId": ".."}, "cannot be empty"),
        ("pets_get_photo", {"petId": "7/photo?"}, "allow_encoded_slashes"),
        ("pets_list_pets", {"X-Shop": "a\r\nX-Admin: 1"}, "control character"),
        ("pets_list_pets", {"X-Admin": "1"}, "no such field"),
    ],
)
def test_an_argument_cannot_change_the_path_or_add_a_header(rt, server, tool, arguments, cause):
    before = len(server.requests)
    assert cause in rt.client().call(tool, arguments).error
    assert len(server.requests) == before


def test_a_failure_quotes_the_response(rt, server):
    server.routes["/v1/pets/8/photo"] = reply({"message": "No pet 8."}, 404, **JSON)
    call = rt.client().call("pets_get_photo", {"petId": "8"})
    assert call.outcome == "TOOL_ERROR"
    assert "404" in call.error and "No pet 8." in call.error


@pytest.mark.integration
def test_importing_again_narrows_the_upstream_and_keeps_the_operators_settings(tmp_path):
    site = Site(tmp_path, '[upstreams.pets]\nurl = "https://a.test"\nheaders.X-Team = "blue"\n')
    (tmp_path / "key").write_text(KEY)
    assert add(site, "--secret-file", "key", "--yes").returncode == 0
    first = site.config.read_text()
    options = ["--only", "listPets", "--secret-file", "key", "--auth", "query:key"]
    assert add(site, *options, input="n\n").returncode == 1
    assert site.config.read_text() == first

    assert add(site, *options, "--yes").returncode == 0
    config = tomllib.loads(site.config.read_text())
    assert list(config["grants"]) == ["pets_list_pets"]
    assert config["upstreams"]["pets"] == {
        "url": "http://127.0.0.1:1/v1",
        "headers": {"X-Team": "blue"},
        "query": {"key": "{pets_secret}"},
        "operations": ["GET /pets"],
    }


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--secret-env", "UNSET"], "UNSET is not set"),
        (["--secret-env", "KEY", "--url", "http://pets.test"], "in the clear"),
        (["--url", "pets.test"], "https://"),
        (["--only", "listPet"], "Did you mean listPets"),
        (["--only", "tracePhoto"], "No tool could be imported"),
    ],
)
def test_a_refused_import_changes_nothing(tmp_path, options, cause):
    site = Site(tmp_path)
    assert cause in add(site, "--yes", *options, env={"KEY": KEY}).stderr
    assert not site.config.read_text()
    assert not (tmp_path / "tools").exists()
