"""Imports the whole API of a real Gitea, and calls it."""

import base64
import subprocess
from pathlib import Path

import pytest

from tests.actions import approve
from tests.gitea import running_gitea
from tests.harness import TOOLCELL, Site
from tests.openapi.documents import PROGRESS

pytestmark = pytest.mark.integration


# Searches all that a sandbox with the API's grant can see for the token, which it gets reversed.
SEARCH = """
import os, pathlib, urllib.request
url = os.environ["TOOLCELL_UPSTREAM_GITEA"] + "/user"
seen = urllib.request.urlopen(url).read() + repr(os.environ).encode()
for root in ("/tmp", "/run", "/data"):
    seen += b"".join(p.read_bytes() for p in pathlib.Path(root).rglob("*") if p.is_file())
print(b'"login":"ana"' in seen, {reversed!r}[::-1].encode() in seen)
"""


@pytest.fixture(scope="module")
def gitea():
    with running_gitea() as url_and_token:
        yield url_and_token


@pytest.fixture(scope="module")
def rt(gitea, tmp_path_factory):
    url, token = gitea
    config = f'[upstreams.gitea]\nurl = "{url}"\nallow_encoded_slashes = true\n'
    site = Site(tmp_path_factory.mktemp("gitea"), config)
    options = ["--url", url, "--secret-env", "TOKEN", "--yes"]
    added = site.cli(
        "add", "openapi", "gitea", f"{url}/swagger.v1.json", *options, env={"TOKEN": token}
    )
    assert (added.returncode, added.stderr) == (0, PROGRESS)
    # Only now, since an import refuses to change an upstream that another tool is granted.
    site.configure(site.config.read_text() + '\n[grants.run_python]\nupstreams = ["gitea"]\n')
    site.start()
    yield site
    site.stop()


def approved(rt, tool, arguments):
    client = rt.client()
    call = client.call(tool, arguments)
    assert call.outcome == "PENDING_APPROVAL", call.error
    approve(rt, call.call_id, wait=True)
    call = client.get_call(call.call_id)
    assert call.outcome == "OK", call.error
    return call.result


def test_every_operation_is_served_from_a_few_sandboxes(rt):
    assert sum(tool.name.startswith("gitea_") for tool in rt.client().list_tools()) == 467
    assert rt.cli("check").returncode == 0
    assert len(rt.containers()) < 16


def test_a_repository_is_created_and_listed_with_a_token_that_no_sandbox_sees(rt, gitea):
    _, token = gitea
    created = approved(
        rt, "gitea_create_current_user_repo", {"body": {"name": "a", "private": True}}
    )
    assert (created["status"], created["body"]["full_name"]) == (201, "ana/a")
    listed = rt.client().call("gitea_user_current_list_repos", {"limit": 50}).result
    assert "ana/a" in [each["full_name"] for each in listed["body"]]

    search = rt.client().call("run_python", {"code": SEARCH.format(reversed=token[::-1])})
    assert search.stdout.split() == [b"True", b"False"], search.stderr
    for path in [rt.config, rt.folder / "serve.log", *(rt.folder / "tools/gitea").iterdir()]:
        assert token.encode() not in path.read_bytes()


def test_files_text_and_attachments(rt):
    repo, client, data = {"owner": "ana", "repo": "b"}, rt.client(), bytes(range(256))
    encoded = base64.b64encode(data).decode()
    approved(rt, "gitea_create_current_user_repo", {"body": {"name": "b", "auto_init": True}})
    file = repo | {"filepath": "my docs/é.bin"}
    approved(rt, "gitea_repo_create_file", file | {"body": {"content": encoded}})
    raw = client.call("gitea_repo_get_raw_file", file)
    assert raw.files[raw.result["file"]] == data

    approved(rt, "gitea_issue_create_issue", repo | {"body": {"title": "Hello"}})
    upload = {"index": 1, "body": {"attachment": {"base64": encoded, "filename": "a.zip"}}}
    attached = approved(rt, "gitea_issue_create_issue_attachment", repo | upload)["body"]
    assert (attached["name"], attached["size"]) == ("a.zip", 256)
    assert "<em>a</em>" in approved(rt, "gitea_render_markdown_raw", {"body": "*a*"})["text"]
    assert approved(rt, "gitea_repo_delete", repo)["status"] == 204
    assert "404" in client.call("gitea_repo_get", repo).error


def test_the_guides_example_runs(gitea, tmp_path):
    url, token = gitea
    guide = (Path(__file__).parents[2] / "docs/guides/openapi.md").read_text()
    script = guide.split("```sh\n")[1].split("```")[0].replace("http://localhost:3000", url)
    site = Site(tmp_path)
    env = site.env | {"GITEA_TOKEN": token, "PATH": f"{Path(TOOLCELL).parent}:{site.env['PATH']}"}
    printed = subprocess.check_output(["sh", "-ec", script], input=b"y\n", env=env, cwd=tmp_path)
    assert b'"status": 200' in printed
