"""Imported tools, scripts, workspaces and files, used by people who sign in, on two replicas."""

import re
import shutil
from dataclasses import dataclass

import pytest

import toolcell
from tests.actions import refusal
from tests.egress.servers import http_server, reply
from tests.harness import Site, eventually, serving
from tests.identity.company import approve_as, record
from tests.identity.issuer import issuing
from tests.mcp_servers.conftest import SMALL_SERVER
from tests.openapi.test_served import PETS
from tests.postgres import postgres
from tests.store import remains
from toolcell_runtime.store import keys

pytestmark = pytest.mark.integration

FUNCTIONS = '''
from pydantic import BaseModel, Field, SecretStr


class Card(BaseModel):
    number: str = Field(json_schema_extra={"format": "password"})


def issue_card(holder: str) -> Card:
    """Issues a card."""
    return Card(number="card-" + holder[::-1] + "-4111")


def card_length(number: SecretStr) -> int:
    """Counts the characters of a card's number."""
    return len(number.get_secret_value())
'''
CONFIG = """
[sandbox]
engine = "{engine}"
warm = 1

[store]
url = "{url}"
keys = "{keys}"

[roles]
staff.tools = ["*", "issue_card", "card_length", "run_python", "run_script"]
approver.rights = ["approve"]

[[oidc]]
issuer = "{issuer}"
audience = "toolcell"
name_claim = "email"
roles = {{ security = "approver", staff = "staff" }}

[quotas.end_users]
"wen@example.com".workspaces = 2
"kim@example.com".cpu_seconds_per_day = 1

[[rules]]
name = "review-echo"
tools = ["small_echo"]
when = "true"
effect = "require_approval"
"""
SCRIPT = """
import tools
number = tools.issue_card(holder="{name}")["number"]
print(tools.card_length(number=number)["result"], tools.small_count()["structuredContent"]["count"])
photo = tools.pets_get_photo(petId="{name}")
tools.pets_set_photo(petId="{name}", body={{"path": photo["file"]}}, _files=photo.files)
with open("report.txt", "w") as report:
    report.write("about {name}")
"""


@dataclass
class Company:
    replicas: list[Site]
    issuer: object
    shop: object
    database: object
    url: str

    def person(self, name, replica=0, group="staff"):
        return self.replicas[replica].client(token=self.issuer.token(name, group))

    def run_script(self, name):
        """Calls each kind of imported tool, and is approved by someone else, elsewhere."""
        photo = f"a photo of {name}".encode()
        self.shop.routes[f"/v1/pets/{name}/photo"] = reply(photo, Content_Type="image/png")
        call = self.person(name).call("run_script", {"code": SCRIPT.format(name=name)})
        assert call.outcome == "PENDING_APPROVAL", (call.error, call.stderr)
        [waiting] = call.waiting_for
        assert refusal(lambda: approve_as(self.person(name, 1, "security"), waiting))
        approve_as(self.person("omar", 1, "security"), waiting)
        return self.person(name, 1).wait_call(call.call_id, timeout=120), waiting


@pytest.fixture(scope="module", params=["docker", "fork"])
def company(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    keys.make_missing(folder / "keys")
    with postgres() as database, issuing() as issuer, http_server() as shop:
        url = database.create_database()
        settings = {"url": url, "keys": folder / "keys", "issuer": issuer.url}
        author = Site(folder / "a")
        (author.folder / "cards.py").write_text(FUNCTIONS)
        for arguments in (
            ["python", "cards.py"],
            ["openapi", "pets", PETS, "--url", shop.url, "--secret-env", "KEY"],
            ["mcp", "small", "--", *SMALL_SERVER],
        ):
            added = author.cli("add", arguments[0], "--yes", *arguments[1:], env={"KEY": "k" * 16})
            assert added.returncode == 0, added.stderr
        config = author.config.read_text() + CONFIG.format(engine=request.param, **settings)
        shutil.copytree(folder / "a/tools", folder / "b/tools")
        with serving(folder / "a", config) as one, serving(folder / "b", config) as other:
            yield Company([one, other], issuer, shop, database, url)
            assert "Traceback" not in one.log() + other.log()
            assert (verified := other.cli("audit", "verify")).returncode == 0, verified


def test_a_script_calls_each_kind_of_imported_tool_once_across_an_approval(company):
    call, approved = company.run_script("ana")
    assert (call.stdout, call.files) == (b"13 1\n", {"report.txt": b"about ana"}), call.error
    seen = [(r.method, r.body) for r in company.shop.requests if "/ana/" in r.target]
    assert seen == [("GET", b""), ("PUT", b"a photo of ana")]
    assert record(company.replicas[0], approved).approval.approver.startswith("omar@example.com")
    assert refusal(lambda: company.person("wen").get_call(call.call_id))


def test_a_sensitive_result_that_a_script_passes_on_is_shown_nowhere(company):
    call, _ = company.run_script("bea")
    assert call.outcome == "OK", call.error
    site = company.replicas[1]
    listed = site.cli("audit", "list", "--end-user", "bea@example.com", "--json").stdout
    ids = set(re.findall(r'"call_id": ?"(\w+)"', listed))
    assert len(ids) == 6
    shown = "".join(site.cli("audit", "show", each).stdout for each in ids)
    shown += site.cli("trace", call.trace_id, "--json").stdout
    assert "card_length" in shown and "issue_card" in shown
    assert "card-aeb" not in listed + shown + "".join(each.log() for each in company.replicas)


def test_an_mcp_servers_state_follows_its_owner_through_replicas_and_approvals(company):
    with company.person("cy").workspace(tool="small_count") as here:
        elsewhere = company.person("cy", 1).workspace(id=here.id)
        counts = [
            each.call("small_count").result["structuredContent"] for each in (here, elsewhere)
        ]
        waiting = elsewhere.call("small_echo")
        assert waiting.outcome == "PENDING_APPROVAL"
        assert approve_as(company.person("omar", 1, "security"), waiting.call_id)
        assert company.person("cy", 1).get_call(waiting.call_id).outcome == "OK"
        counts.append(here.call("small_count").result["structuredContent"])
        assert counts == [{"count": 1}, {"count": 2}, {"count": 3}]
        by_another = company.person("wen", 1).call("small_count", workspace=here.id)
        assert "The workspace is gone" in by_another.error


def test_every_kind_of_workspace_on_either_replica_counts_toward_one_quota(company):
    def full(replica):
        client = company.person("wen", replica)
        return refusal(lambda: client.workspace().close()) == "QUOTA_EXCEEDED"

    with company.person("wen").workspace(tool="small_count"):
        assert not full(1)
        with eventually(lambda: not full(1) and company.person("wen", 1).workspace()):
            eventually(lambda: full(0), interval=0.5)
            company.person("cy").workspace().close()
    eventually(lambda: not full(0), interval=0.5)


def test_a_scripts_calls_use_up_its_persons_cpu_time_on_every_replica(company):
    spin = "from time import process_time as t\nend = t() + 1.2\nwhile t() < end: pass"
    call = company.person("kim").call("run_script", {"code": f"tools.run_python({spin!r})"})
    assert call.outcome == "OK", call.error

    def count(name):
        return refusal(lambda: company.person(name, 1).call("small_count"))

    eventually(lambda: count("kim") == "QUOTA_EXCEEDED", interval=0.5)
    assert count("cy") is None


def test_erasure_reaches_scripts_imported_calls_files_and_workspaces_on_both_replicas(company):
    one, other = company.replicas
    workspaces = {}
    for name in "zelda", "yusuf":
        assert company.run_script(name)[0].outcome == "OK"
        workspaces[name] = company.person(name).workspace()
        workspaces[name].put(f"{name}.txt", f"notes of {name}".encode())
        workspaces[name].snapshot()

    erased = other.cli("audit", "erase", "--end-user", "zelda@example.com", "--yes")
    assert erased.returncode == 0, erased.stderr
    assert workspaces["yusuf"].get("yusuf.txt") == b"notes of yusuf"
    homes = [one.home, other.home]
    readable = remains.decrypted(company.url, one.folder.parent / "keys", homes)
    left = b"\n".join(readable.values())
    left += remains.raw(one.folder, other.folder)
    left += remains.raw(remains.postgres_files(company.database, company.url))
    assert not remains.says("zelda", left) and not remains.says("adlez", left)
    for mark in "a photo of yusuf", "notes of yusuf", "/pets/yusuf/photo":
        assert remains.says(mark, left)
    with pytest.raises(toolcell.WorkspaceError, match="gone"):
        workspaces["zelda"].get("zelda.txt")
