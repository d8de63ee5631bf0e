"""deploy/kubernetes on the rig in its networked mode: two replicas, sharing PostgreSQL.

The rig enforces no NetworkPolicy, so a stand-in does: see Cluster.cutting_off. It has no Service
network either, so the replicas reach the API server, which is their canary, at a listener that the
test starts on the node.
"""

import itertools
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest
import trustme

import toolcell
from tests.deploy.cluster import NODE, cluster
from tests.deploy.conftest import DEPLOY
from tests.deploy.counter import counter
from tests.deploy.names import name_server
from tests.harness import eventually, free_port
from tests.postgres import postgres
from toolcell.v1 import approvals_pb2, approvals_pb2_grpc, status_pb2, status_pb2_grpc
from toolcell_runtime.store.keys import make_missing

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(1800)]

REPLICAS = "app.kubernetes.io/name=toolcell-runtime"
SERVICE = "toolcell-runtime.toolcell.svc"
SANDBOXES = "toolcell.sandbox"

MORE_CONFIG = """
[roles.person]
rights = ["approve", "audit"]
[callers.ada]
role = "person"
[grants.run_shell]
hosts = ["{node}:{port}"]
[[rules]]
name = "ask-first"
tools = ["calculate"]
when = "args.expression == '6 * 7'"
effect = "require_approval"
"""
OVERLAY = """
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {{name: toolcell-runtime}}
      spec:
        template:
          spec:
            containers:
              - name: runtime
                imagePullPolicy: Never
                resources: {{requests: {{cpu: 100m}}}}
                env:
                  - {{name: KUBERNETES_SERVICE_HOST, value: "{node}"}}
                  - {{name: KUBERNETES_SERVICE_PORT, value: "6443"}}
"""


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


class Deployment:
    def __init__(self, node, folder, witness):
        self.node, self.folder, self.witness = node, folder, witness
        self.tokens = {}
        self._ports = {}

    def kubectl(self, *arguments, **options):
        return self.node.kubectl("--namespace=toolcell", *arguments, **options)

    def toolcell(self, *arguments):
        return self.kubectl("exec", "deployment/toolcell-runtime", "--", "toolcell", *arguments)

    def replicas(self):
        """Both pods, once they are ready."""

        def ready():
            pods = self.node.pods(REPLICAS)
            statuses = [s for pod in pods for s in pod["status"].get("containerStatuses", ())]
            return [status["ready"] for status in statuses] == [True, True] and pods

        return eventually(ready, timeout=240, interval=1)

    def address(self, pod):
        ip = pod["status"]["podIP"]
        if ip not in self._ports:
            self._ports[ip] = self.node.bring_out(f"{ip}:7443")
        return f"127.0.0.1:{self._ports[ip]}"

    def client(self, pod, caller="app"):
        return self.connect(self.address(pod), caller)

    def connect(self, address, caller="app"):
        if caller not in self.tokens:
            self.tokens[caller] = self.toolcell("tokens", "create", caller)
        client = toolcell.Client(address, token=self.tokens[caller], ca=self.folder / "ca.crt")
        # The other replica learns of a new token within a second.
        eventually(lambda: getattr(attempt(client.list_tools), "reason", "") != "BAD_CREDENTIAL")
        return client

    def status(self, pod):
        with self.client(pod, "ada") as client:
            stub = client.service(status_pb2_grpc.StatusStub)
            return stub.GetStatus(status_pb2.GetStatusRequest())


def attempt(function, *arguments, **options):
    try:
        return function(*arguments, **options)
    except toolcell.RpcError as error:
        return error


def served(client, tool, arguments, **options):
    """The call, tried again for as long as nothing can have run."""

    def answer():
        found = attempt(client.call, tool, arguments, **options)
        return not isinstance(found, toolcell.RpcError) and found

    return eventually(answer, timeout=180, interval=0.5)


@pytest.fixture(scope="module")
def deployment(published, release, tmp_path_factory):
    folder = shutil.copytree(DEPLOY / "kubernetes", tmp_path_factory.mktemp("deploy") / "k")
    images = [f"toolcell-runtime:{release}", f"toolcell-orchestrator:{release}"]
    subprocess.run(["docker", "save", "--output", folder / "release.tar", *images], check=True)
    with ExitStack() as stack:
        database, witness = stack.enter_context(postgres()), stack.enter_context(counter())
        archives = [published.archive, folder / "release.tar"]
        node = stack.enter_context(cluster(archives, networked=True))
        node.socat(f"TCP-LISTEN:6443,bind={NODE},fork", "TCP:127.0.0.1:6443,nodelay", inside=True)
        node.bring_in(database.port)
        node.bring_in(witness.port)
        deployment = Deployment(node, folder, witness)

        shutil.copy(published.lock, folder)
        edit(folder / "toolcell.toml", "warm = 16", "warm = 2\nkubernetes.policy_seconds = 8")
        with (folder / "toolcell.toml").open("a") as file:
            file.write(MORE_CONFIG.format(node=NODE, port=witness.port))
        for name, path in (("runtime", folder), ("orchestrator", folder / "agents")):
            old = f"newName: registry.example.com/toolcell-{name}"
            edit(path / "kustomization.yaml", old, f"newTag: {release}")
        with (folder / "kustomization.yaml").open("a") as file:
            file.write(OVERLAY.format(node=NODE))

        authority = trustme.CA()
        issued = authority.issue_cert("127.0.0.1", SERVICE)
        authority.cert_pem.write_to_path(folder / "ca.crt")
        issued.cert_chain_pems[0].write_to_path(folder / "tls.crt")
        issued.private_key_pem.write_to_path(folder / "tls.key")
        make_missing(folder / "keys")
        url = database.create_database().replace("127.0.0.1", NODE)
        node.kubectl("apply", "-f", folder / "namespace.yaml")
        for name, sources in {
            "toolcell-tls": [f"--from-file={folder}/tls.{part}" for part in ("crt", "key")],
            "toolcell-keys": [f"--from-file={folder}/keys"],
            "toolcell-store": [f"--from-literal=url={url}"],
        }.items():
            deployment.kubectl("create", "secret", "generic", name, *sources)
        node.kubectl("apply", "--warnings-as-errors", "--kustomize", folder)
        try:
            deployment.replicas()
            yield deployment
        finally:
            print(deployment.kubectl("get", "pods,events", check=False)[-6000:])
            print(deployment.kubectl("logs", "-l", REPLICAS, "--tail=40", check=False))


def test_pods_that_can_reach_a_listener_are_refused_and_start_no_tool(deployment):
    pod = deployment.replicas()[0]
    with deployment.client(pod) as client:
        refused = attempt(client.call, "run_python", {"code": "print(1)"})
    assert isinstance(refused, toolcell.RpcError) and refused.code.name == "UNAVAILABLE"
    problems = {tool.name: tool.problem for tool in deployment.status(pod).tools}
    assert f"not cut off from the network: one reached {NODE}:6443" in problems["run_python"]
    # Sandboxes go on being tried, and none gets past its launcher.
    seen = set()
    eventually(lambda: seen.update(in_pods()) or "relay" in seen, timeout=120)
    assert "supervisor" not in seen


def in_pods():
    for process in psutil.process_iter(["cmdline", "uids"]):
        words = process.info["cmdline"] or [""]
        if "/opt/toolcell/pod/relay.py" in words:
            yield "relay"
        elif process.info["uids"].real >= 1_000_000 and "python" in words[0]:
            yield "supervisor"


@pytest.fixture(scope="module")
def cut_off(deployment):
    with deployment.node.cutting_off(SANDBOXES):
        for pod in deployment.replicas():
            with deployment.client(pod) as client:
                served(client, "run_shell", {"command": "true"})
        yield deployment


def test_the_manifests_serve_a_call_under_their_own_service_account(cut_off):
    pod = cut_off.replicas()[0]
    with cut_off.client(pod) as client:
        assert served(client, "run_python", {"code": "print(6 * 7)"}).stdout == b"42\n"
    eventually(lambda: "supervisor" in in_pods())
    assert pod["spec"]["serviceAccountName"] == "toolcell-runtime"

    def may(*action):
        account = "--as=system:serviceaccount:toolcell:toolcell-runtime"
        return cut_off.kubectl("auth", "can-i", account, *action, check=False).strip() == "yes"

    assert may("create", "pods")
    assert not may("create", "pods", "--namespace=toolcell-agents")
    assert not may("get", "secrets")
    assert not may("create", "pods", "--subresource=exec")
    assert not may("patch", "pods", "--subresource=ephemeralcontainers")
    assert not may("patch", "deployments")


def test_a_node_can_be_drained_of_sandboxes_and_one_in_use_is_kept_from_autoscalers(cut_off):
    def evictable():
        key = "cluster-autoscaler.kubernetes.io/safe-to-evict"
        return {pod["metadata"]["annotations"][key] for pod in cut_off.node.pods(SANDBOXES)}

    replica = cut_off.replicas()[0]
    eventually(lambda: evictable() == {"true"}, interval=1)
    options = ["--delete-emptydir-data", f"--pod-selector={SANDBOXES}", "--dry-run=server"]
    assert "toolcell-sandbox-" in cut_off.kubectl("drain", replica["spec"]["nodeName"], *options)
    with cut_off.client(replica) as client, client.workspace(tool="run_python") as workspace:
        workspace.call("run_python", {"code": "1"})
        eventually(lambda: "false" in evictable(), interval=1)


def test_the_orchestrators_manifests_apply_and_it_becomes_ready(deployment):
    node, folder = deployment.node, deployment.folder
    node.kubectl("apply", "--warnings-as-errors", "--kustomize", folder / "agents")
    variables = {
        "TOOLCELL_TOKEN": deployment.toolcell("tokens", "create", "orchestrator").strip(),
        "TOOLCELL_MODEL": "openai-chat:unused",
        "OPENAI_API_KEY": "unused",
    }
    own = "--namespace=toolcell-agents"
    for name, sources in {
        "toolcell-tls": [
            f"--from-file={folder / name}" for name in ("tls.crt", "tls.key", "ca.crt")
        ],
        "toolcell-agents": [f"--from-literal={name}={text}" for name, text in variables.items()],
    }.items():
        node.kubectl(own, "create", "secret", "generic", name, *sources)
    try:
        node.kubectl(own, "rollout", "status", "deployment/toolcell-orchestrator", "--timeout=120s")
    finally:
        print(node.kubectl(own, "logs", "deployment/toolcell-orchestrator", check=False))
        node.kubectl("delete", "--wait=false", "--kustomize", folder / "agents")


def test_one_client_spreads_its_requests_over_the_replicas(cut_off):
    hosts, port = ["127.0.0.2", "127.0.0.3"], free_port()
    for host, pod in zip(hosts, cut_off.replicas(), strict=True):
        cut_off.node.bring_out(f"{pod['status']['podIP']}:7443", host, port)
    with (
        name_server(hosts) as dns,
        cut_off.connect(f"dns://{dns}/{SERVICE}:{port}", "ada") as client,
    ):
        stub, seen = client.service(status_pb2_grpc.StatusStub), set()
        request = status_pb2.GetStatusRequest()
        eventually(lambda: seen.add(stub.GetStatus(request).instance_id) or len(seen) == 2)


def test_a_workspace_is_reached_through_either_replica(cut_off):
    one, other = cut_off.replicas()
    with cut_off.client(one) as holder, cut_off.client(other) as second:
        workspace = holder.open_workspace()
        served(holder, "run_python", {"code": "x = 6"}, workspace=workspace)
        call = second.call("run_python", {"code": "print(x * 7)"}, workspace=workspace)
        second.close_workspace(workspace)
    assert call.stdout == b"42\n"


def test_a_pod_whose_policy_lapses_is_ended(cut_off):
    def running():
        pods = cut_off.node.pods(SANDBOXES)
        return {p["metadata"]["name"]: p for p in pods if p["status"]["phase"] == "Running"}

    with cut_off.client(cut_off.replicas()[0]) as client:
        name = served(
            client, "run_python", {"code": "1"}, workspace=client.open_workspace()
        ).sandbox_id
        cut_off.node.reconnect(running()[name]["status"]["podIP"])
        eventually(lambda: name not in running(), interval=1)


def serving_process(pod):
    """The runtime in one of the test's pods, as the node sees it."""
    (found,) = (
        process
        for process in psutil.process_iter(["cmdline", "environ"])
        if (process.info["environ"] or {}).get("TOOLCELL_POD_UID") == pod["metadata"]["uid"]
        and process.info["cmdline"][-1] == "serve"
    )
    return found


def test_killing_a_replica_under_load_loses_nothing_and_repeats_nothing(cut_off):
    doomed, survivor = cut_off.replicas()
    first, second = cut_off.client(doomed), cut_off.client(survivor)
    instance = cut_off.status(doomed).instance_id
    pending = first.call("calculate", {"expression": "6 * 7"})
    assert pending.outcome == "PENDING_APPROVAL"
    seen, answers, stop = cut_off.witness.seen, {}, threading.Event()

    def request(name, seconds=0):
        url = f"http://{NODE}:{cut_off.witness.port}/{name}"
        return "run_shell", {"command": f"curl -sf {url} && sleep {seconds} && echo $RANDOM"}

    def send(client, name, seconds=0):
        call = attempt(client.call, *request(name, seconds), request_id=name)
        if isinstance(call, toolcell.RpcError):
            call = served(second, *request(name, seconds), request_id=name)
        answers[name] = call

    def load(client, prefix):
        for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            send(client, f"{prefix}-{number}")

    with first, second, ThreadPoolExecutor() as threads:
        clients = {"a": first, "b": first, "c": second, "d": second}
        work = [threads.submit(load, client, prefix) for prefix, client in clients.items()]
        try:
            eventually(lambda: {"a-1", "b-1", "c-1"} <= answers.keys(), timeout=240)
            work.append(threads.submit(send, first, "long", 25))
            eventually(lambda: seen["long"], timeout=120)
            assert cut_off.node.pods(f"toolcell.instance={instance}")
            serving_process(doomed).kill()
            before = len(answers)
            eventually(lambda: "long" in answers and len(answers) > before + 6, timeout=240)
        finally:
            stop.set()
        for future in work:
            future.result()

        assert answers["long"].outcome == "UNKNOWN"
        for name, call in answers.items():
            kept = second.get_call(call.call_id)
            again = second.call(*request(name, 25 * (name == "long")), request_id=name)
            assert (kept.outcome, kept.stdout) == (call.outcome, call.stdout)
            assert (again.call_id, again.stdout) == (call.call_id, call.stdout)
            assert call.outcome == "UNKNOWN" or (call.outcome, seen[name]) == ("OK", 1)
        assert set(seen.values()) == {1}

        with cut_off.client(survivor, "ada") as person:
            approvals = person.service(approvals_pb2_grpc.ApprovalsStub)
            approvals.ApproveCall(approvals_pb2.ApproveCallRequest(call_id=pending.call_id))
        assert second.wait_call(pending.call_id, timeout=120).result == {"value": "42"}
    eventually(lambda: not cut_off.node.pods(f"toolcell.instance={instance}"), interval=1)
    cut_off.replicas()
    cut_off.toolcell("audit", "verify")  # Exits with 1 if any replica's chain is broken.


def test_sandboxes_go_with_their_runtimes_pod_when_no_replica_is_left_to_sweep(cut_off):
    replicas = cut_off.replicas()
    eventually(lambda: cut_off.node.pods(SANDBOXES), timeout=120)
    for process in map(serving_process, replicas):
        process.suspend()
    owners = {pod["metadata"]["ownerReferences"][0]["uid"] for pod in cut_off.node.pods(SANDBOXES)}
    assert owners and owners <= {pod["metadata"]["uid"] for pod in replicas}
    cut_off.kubectl("delete", "deployment", "toolcell-runtime", "--cascade=orphan")
    cut_off.kubectl("delete", "replicasets", "--all", "--cascade=orphan")
    cut_off.kubectl("delete", "pods", "-l", REPLICAS, "--force", "--grace-period=0")
    eventually(lambda: not cut_off.node.pods(SANDBOXES), interval=1)
