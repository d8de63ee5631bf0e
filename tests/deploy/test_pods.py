"""A runtime outside the cluster, with pods for sandboxes."""

import base64
import json
import secrets
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.calls.saving import check_saved_files_come_back
from tests.deploy.cluster import cluster
from tests.deploy.counter import counter
from tests.harness import eventually, serving
from toolcell import RpcError

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(900)]

FORK = """
import os, time
children = 0
try:
    while children < 100:
        if not os.fork():
            time.sleep(60)
        children += 1
except OSError:
    pass
print(children)
"""


@pytest.fixture(scope="module")
def node(published):
    with cluster([published.archive]) as node:
        restricted = "pod-security.kubernetes.io/enforce=restricted"
        node.kubectl("label", "namespace", "default", restricted)
        yield node


@pytest.fixture(scope="module")
def config(node, published):
    def text(more="", cluster="", sandbox="warm = 0", tools=published.tools):
        return f"""
            tool_folders = ["{tools}"]
            [images]
            lock = "{published.lock}"
            [store]
            lease_seconds = 5
            [sandbox]
            engine = "kubernetes"
            {sandbox}
            [sandbox.kubernetes]
            kubeconfig = "{node.kubeconfig}"
            {cluster}
            {more}
        """

    return text


@pytest.fixture(scope="module")
def rt(config, tmp_path_factory):
    # With no Docker engine to find.
    env = {"DOCKER_HOST": f"unix://{tmp_path_factory.mktemp('none')}/docker.sock"}
    with serving(tmp_path_factory.mktemp("pods"), config("[limits]\nprocesses = 20"), env) as rt:
        yield rt


def pods_of(node, rt):
    return node.pods(f"toolcell.instance={rt.instance_id}")


def test_the_nodes_log_has_the_traffic_but_no_argument_result_or_file(node, rt):
    word = secrets.token_hex(12)
    client = rt.client()
    workspace = client.open_workspace()
    code = f"import sys; print('{word}' * 5000); open('f', 'w').write('{word}'); sys.exit('{word}')"
    call = client.call("run_python", {"code": code}, workspace=workspace)
    assert word.encode() in call.stdout and call.files == {"f": word.encode()}
    eventually(lambda: len(node.node_logs()) > len(call.stdout))
    kept = node.node_logs() + json.dumps(pods_of(node, rt)).encode()
    client.close_workspace(workspace)
    assert word.encode() not in kept and base64.b64encode(word.encode()) not in kept


def test_a_tool_can_write_no_file_of_the_nodes_and_has_no_token(rt):
    command = """
        for path in $(cut -d' ' -f2 /proc/mounts); do
            [ -w $path ] && [ ! -c $path ] && echo $path
        done
        ls /var/run/secrets 2>/dev/null; grep -c closed/log /proc/mounts
    """
    lines = rt.client().call("run_shell", {"command": command}).stdout.split()
    assert sorted(lines) == [b"/dev/mqueue", b"/dev/shm", b"/tmp", b"1"]


def test_each_pod_has_a_process_limit_of_its_own(rt):
    client = rt.client()
    code = FORK + "time.sleep(3)"
    with ThreadPoolExecutor() as threads:
        calls = list(threads.map(lambda _: client.call("run_python", {"code": code}), range(3)))
    assert [call.stdout for call in calls] == [b"19\n"] * 3


def test_an_image_from_scratch_runs_with_the_limit_set_before_it_starts(node, rt):
    client = rt.client()
    assert client.call("shout", {"text": "pod"}).result == {"text": "POD"}
    with ThreadPoolExecutor() as threads:
        hanging = threads.submit(client.call, "shout", {"text": "hang"}, timeout=5)
        pid = eventually(lambda: node.run("pgrep", "-x", "shout", check=False)).strip()
        with open(f"/proc/{pid}/limits") as limits:
            assert ["Max", "processes", "21", "21", "processes"] in map(str.split, limits)
        (closed,) = Path(f"/proc/{pid}/root").glob(".launcher-*/closed")
        assert (closed.stat().st_uid, closed.stat().st_mode & 0o777) == (0, 0o700)
        assert hanging.result().outcome == "TIMEOUT"


def test_a_workspace_keeps_its_state_and_its_pod_goes_when_it_is_closed(node, rt):
    client = rt.client()
    workspace = client.open_workspace()
    client.call("run_python", {"code": "x = 6"}, workspace=workspace)
    assert (
        client.call("run_python", {"code": "print(x * 7)"}, workspace=workspace).stdout == b"42\n"
    )
    client.close_workspace(workspace)
    eventually(lambda: not pods_of(node, rt))


def test_a_workspace_and_its_snapshot_outlast_their_pod_and_their_runtime(config, tmp_path):
    with serving(tmp_path, config()) as site:
        check_saved_files_come_back(site, site)


def test_a_pod_deleted_during_a_call_is_an_unknown_outcome(node, rt):
    events = rt.client().stream("run_shell", {"command": "echo started; sleep 60"})
    next(event for event in events if "started" in str(event))
    node.kubectl("delete", "pods", "-l", f"toolcell.instance={rt.instance_id}")
    assert list(events)[-1].outcome == "UNKNOWN"


def test_only_a_granted_host_is_reached(config, tmp_path):
    with counter() as granted, counter() as other:
        grant = f'[grants.run_shell]\nhosts = ["127.0.0.1:{granted.port}"]'
        command = "".join(
            f"curl -s --noproxy '' http://127.0.0.1:{server.port}/seen; "
            for server in (granted, other)
        )
        with serving(tmp_path, config(grant)) as rt:
            rt.client().call("run_shell", {"command": command})
        assert (granted.seen, other.seen) == ({"seen": 1}, {})


def claim(node, name, folder):
    folder.chmod(0o755)
    size = {"storage": "1Mi"}
    shared = {"accessModes": ["ReadWriteMany"], "storageClassName": name}
    node.apply(
        {
            "apiVersion": "v1",
            "kind": "PersistentVolume",
            "metadata": {"name": name},
            "spec": {**shared, "capacity": size, "hostPath": {"path": str(folder)}},
        },
        {
            "apiVersion": "v1",
            "kind": "PersistentVolumeClaim",
            "metadata": {"name": name},
            "spec": {**shared, "resources": {"requests": size}},
        },
    )
    node.kubectl("wait", "pvc", name, "--for=jsonpath={.status.phase}=Bound", "--timeout=60s")


def test_a_folder_is_a_read_only_claim_and_is_refused_once_it_holds_a_socket(
    node, config, tmp_path_factory
):
    folder = tmp_path_factory.mktemp("claim")
    (folder / "note").write_text("hello")
    (folder / "note").chmod(0o666)
    claim(node, "notes", folder)
    grants = '[grants.run_shell]\nfolders.notes = "claim:notes"'
    with serving(tmp_path_factory.mktemp("site"), config(grants)) as rt:
        command = {"command": "cat /data/notes/note; echo more >> /data/notes/note"}
        call = rt.client().call("run_shell", command)
        assert call.stdout == b"hello" and b"Read-only file system" in call.stderr
        with socket.socket(socket.AF_UNIX) as way_out:
            way_out.bind(str(folder / "socket"))
        assert "/data/notes/socket" in refusal(rt, "run_shell", command)


def refusal(rt, tool, arguments):
    """Why a call did not run, however it is reported."""
    try:
        call = rt.client().call(tool, arguments)
    except RpcError as error:
        return f"{error} {rt.status()}"
    assert call.outcome != "OK" and not call.stdout
    return f"{call.error} {rt.status()}"


def test_a_runtime_class_is_asked_for(node, config, tmp_path):
    with serving(tmp_path, config(sandbox='warm = 0\nruntime = "strong"')) as rt:
        assert 'RuntimeClass \\"strong\\" not found' in refusal(
            rt, "calculate", {"expression": "1"}
        )
        kind = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass"}
        node.apply({**kind, "metadata": {"name": "strong"}, "handler": "runc"})
        eventually(lambda: serves(rt))


def serves(rt):
    try:
        return rt.client().call("calculate", {"expression": "1"}).outcome == "OK"
    except RpcError:
        return False


def test_pods_outlast_a_quiet_runtime_but_not_a_frozen_one_and_are_swept(node, config, tmp_path):
    def phases():
        return {pod["metadata"]["name"]: pod["status"]["phase"] for pod in pods_of(node, rt)}

    with serving(tmp_path, config(cluster="silence_seconds = 5")) as rt:
        call = rt.client().call("run_shell", {"command": "sleep 7; echo awake"})
        assert call.stdout == b"awake\n"
        client = rt.client()
        workspace = client.open_workspace()
        name = client.call("run_python", {"code": "1"}, workspace=workspace).sandbox_id
        assert phases()[name] == "Running"
        rt.process.send_signal(signal.SIGSTOP)
        try:
            eventually(lambda: phases()[name] == "Failed")
        finally:
            rt.process.kill()
    with serving(tmp_path, None):
        eventually(lambda: not phases())
