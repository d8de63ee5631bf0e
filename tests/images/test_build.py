"""`toolcell build` on a real engine, and the tools that it builds, called through a runtime."""

import json
import subprocess

import pytest

from tests.harness import Site, eventually, serving
from tests.images.folders import write_compiled_tool, write_tool
from tests.images.wheelhouse import only_from, wheel

CONFIG = 'tool_folders = ["tools"]\n[sandbox]\nwarm = 0\n'

BOSSY = """
FROM toolcell-base
RUN mkdir -m 777 /space
ENV GREETING="hello there" PYTHONHOME=/nowhere
VOLUME /space
USER root
HEALTHCHECK --interval=1s CMD ["false"]
ONBUILD RUN false
ENTRYPOINT ["false"]
"""
LOOK_AROUND = """
import os
def run(text):
    return {"text": repr(eval(text))}
"""
INTERFACES = "FROM toolcell-base\nRUN echo {} $(cut -s -d: -f1 /proc/net/dev) && false"


def built(site, *arguments):
    done = site.cli("build", "--json", *arguments)
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    assert bool(done.returncode) == bool(report["problems"])
    return report | {"progress": done.stderr}


def docker(*arguments):
    return subprocess.check_output(["docker", *arguments], text=True).strip()


@pytest.fixture(scope="module")
def rt(tmp_path_factory):
    folder = tmp_path_factory.mktemp("build")
    wheel(folder, "outer", requires=["inner"], code="from inner import WORD")
    wheel(folder, "inner", code="WORD = 'from a wheel'")
    tools = folder / "tools"
    write_compiled_tool(tools)
    write_tool(tools, "wheeled", {"requirements.txt": "outer==1.0\n", "tool.py": LOOK_AROUND})
    write_tool(tools, "bossy", {"Dockerfile": BOSSY, "tool.py": LOOK_AROUND})
    with serving(folder, CONFIG, only_from(folder)) as rt:
        rt.report = built(rt)
        assert not rt.report["problems"]
        # The tools behind a workspace's put and get are built, but never listed.
        names = {name for name in rt.report["images"] if not name.startswith("workspace_")}
        eventually(lambda: names <= {tool.name for tool in rt.client().list_tools()})
        yield rt


def evaluate(rt, tool, text):
    call = rt.client().call(tool, {"text": text})
    assert call.outcome == "OK", call.error
    return call.result["text"]


def test_a_compiled_tool_runs_in_a_from_scratch_image(rt):
    call = rt.client().call("shout", {"text": "quiet"})
    assert (call.result, call.files) == ({"text": "QUIET"}, {"copy.txt": b"QUIET"})


def test_a_compiled_tool_has_the_same_limits_and_errors(rt):
    assert rt.client().call("shout", {"text": "hang"}, timeout=0.2).outcome == "TIMEOUT"
    call = rt.client().call("shout", {"text": "fail"})
    assert (call.outcome, call.exit_code, call.stderr) == ("TOOL_ERROR", 3, b"no good")


def test_requirements_and_their_dependencies_can_be_imported(rt):
    assert evaluate(rt, "wheeled", "__import__('outer').WORD") == "'from a wheel'"
    assert rt.client().call("run_python", {"code": "import outer"}).outcome == "TOOL_ERROR"


def test_of_an_images_settings_only_its_variables_take_effect(rt):
    seen = evaluate(
        rt, "bossy", "os.getuid() > 0, os.access('/space', os.W_OK), os.getenv('GREETING')"
    )
    assert seen == "(True, False, 'hello there')"
    assert not json.loads(docker("inspect", rt.report["images"]["bossy"]))[0]["Config"]["Volumes"]


def test_what_has_not_changed_is_skipped_and_a_handler_needs_no_build(rt):
    (rt.folder / "tools/wheeled/extra.py").write_text("new = True")
    again = built(rt)
    assert again["images"] == rt.report["images"]
    assert again["progress"] == ""
    assert all(image.startswith("sha256:") for image in again["images"].values())


def test_the_base_image_has_curl_and_certificates(rt):
    command = "curl --version && test -s /etc/ssl/certs/ca-certificates.crt && python -V"
    assert rt.client().call("run_shell", {"command": command}).outcome == "OK"


def test_a_tool_waits_for_its_build_and_the_others_do_not(rt):
    write_tool(rt.folder / "tools", "later", {"requirements.txt": "absent==1\n", "tool.py": ""})
    eventually(lambda: "Run `toolcell build`" in str(rt.status()))
    assert evaluate(rt, "wheeled", "1") == "1"
    assert "absent==1" in built(rt, "later")["problems"]["later"]
    (rt.folder / "tools/later/requirements.txt").unlink()


def test_a_dockerfile_has_a_network_only_by_grant(tmp_path):
    site = Site(tmp_path, CONFIG + "[grants.online]\nbuild_network = true\npin = false\n")
    for name in ("offline", "online"):
        write_tool(tmp_path / "tools", name, {"Dockerfile": INTERFACES.format(name), "tool.py": ""})
    problems = built(site, "offline", "online")["problems"]
    assert "eth0" in problems["online"]
    assert "eth0" not in problems["offline"] and "offline lo" in problems["offline"]
    assert "build_network = true" in problems["offline"]


@pytest.mark.integration
def test_a_prebuilt_image_stays_pinned_until_the_next_build(rt, tmp_path):
    name = f"toolcell-test-{tmp_path.stat().st_ino}"
    write_tool(tmp_path / "tools", "ready", {}, f'image: "{name}" command: "/shout"')
    site = Site(tmp_path, CONFIG)
    labels = json.loads(docker("inspect", rt.report["images"]["shout"]))[0]["Config"]["Labels"]
    docker("tag", json.loads(labels["toolcell.start"])["source"], name)
    try:
        first = built(site, "ready")["images"]["ready"]
        docker("tag", rt.report["images"]["shout"], name)
        assert "STILL" in site.cli("call", "ready", '{"text": "still"}').stdout
        second = built(site, "ready")
        assert not second["problems"] and second["images"]["ready"] != first
    finally:
        docker("rmi", name)


def test_a_build_that_runs_too_long_is_stopped_and_leaves_no_container(rt, tmp_path):
    command = f"sleep {100_000 + tmp_path.stat().st_ino}"
    write_tool(tmp_path / "tools", "slow", {"Dockerfile": f"FROM toolcell-base\nRUN {command}"})
    site = Site(tmp_path, CONFIG + "[images]\nbuild_seconds = 3")
    assert "within [images] build_seconds" in built(site, "slow")["problems"]["slow"]
    eventually(lambda: command not in docker("ps", "--all", "--no-trunc"))
