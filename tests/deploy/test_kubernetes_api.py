"""The Kubernetes engine's requests, on a loopback server that keeps the API server's rules."""

import asyncio
import json
import sys
import time
from contextlib import aclosing, asynccontextmanager
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from tests.store.calls import until
from toolcell_runtime.core.limits import Limits
from toolcell_runtime.images import Program
from toolcell_runtime.sandbox import SandboxConfig, Spec
from toolcell_runtime.sandbox.engines.engine import EngineError
from toolcell_runtime.sandbox.engines.kubernetes import credentials, pod
from toolcell_runtime.sandbox.engines.kubernetes.api import Pods
from toolcell_runtime.sandbox.engines.kubernetes.manifest import pod_for
from toolcell_runtime.sandbox.kubernetes_config import KubernetesConfig

EXEC_API = "client.authentication.k8s.io/v1"
SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"
POD = {"metadata": {"name": "a", "resourceVersion": "1"}}
# Its tokens count its runs, and last an hour.
PLUGIN = f"""
import json, pathlib, sys, time
runs = pathlib.Path(sys.argv[1])
if runs.read_text() == "fail":
    sys.exit("sign in again")
runs.write_text(runs.read_text() + "x")
expiry = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 3600))
status = dict(token=runs.read_text(), expirationTimestamp=expiry)
print(json.dumps(dict(apiVersion="{EXEC_API}", kind="ExecCredential", status=status)))
"""


class ApiServer:
    def __init__(self):
        self.tokens, self.patches, self.refused_tokens, self.busy_answers = [], [], set(), []

    async def answer(self, request):
        self.tokens.append(token := request.headers["Authorization"].removeprefix("Bearer "))
        if token in self.refused_tokens:
            return web.json_response({"message": "Unauthorized"}, status=401)
        if self.busy_answers and (busy := self.busy_answers.pop(0)):
            return web.Response(status=busy[0], headers=busy[1])
        if request.path.endswith("/attach"):
            await (socket := web.WebSocketResponse(protocols=["v4.channel.k8s.io"])).prepare(
                request
            )
            await socket.receive()
            return socket
        if request.method == "PATCH":
            assert request.content_type == "application/merge-patch+json"
            self.patches.append((request.path.rpartition("/")[2], await request.json()))
        return web.json_response(
            {"type": "MODIFIED", "object": POD} if "watch" in request.query else POD
        )


@asynccontextmanager
async def connected(folder, user=None, patience=60):
    api, app = ApiServer(), web.Application()
    app.router.add_route("*", "/{path:.*}", api.answer)
    (runs := folder / "runs").write_text("")
    plugin = {"apiVersion": EXEC_API, "command": sys.executable}
    plugin["args"] = ["-IS", "-c", PLUGIN, str(runs)]
    async with TestServer(app, host="127.0.0.1") as server:
        kubeconfig = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": {"server": str(server.make_url(""))}}],
            "users": [{"name": "u", "user": user or {"exec": plugin}}],
        }
        (folder / "kubeconfig").write_text(json.dumps(kubeconfig))
        pods = await Pods.connect(KubernetesConfig(kubeconfig=folder / "kubeconfig"), patience)
        try:
            yield api, pods
        finally:
            await pods.close()


async def attach(pods):
    await (await pods.attach("a", "relay")).close()


async def watch(pods):
    async with aclosing(pods.watch("a")) as changes:
        assert [await anext(changes), await anext(changes)] == [POD, POD]


REQUESTS = {
    "create": lambda pods: pods.create(POD),
    "delete": lambda pods: pods.delete("a"),
    "annotate": lambda pods: pods.annotate("a", {"b": "c"}),
    "attach": attach,
    "watch": watch,
}


async def test_a_plugins_token_is_renewed_before_it_expires(tmp_path, monkeypatch):
    async with connected(tmp_path) as (api, pods):
        await pods.get("a")
        later = time.time() + 3300
        monkeypatch.setattr(credentials, "time", SimpleNamespace(time=lambda: later))
        await pods.get("a")
        await pods.get("a")
        assert api.tokens == ["x", "xx", "xx"]

        later += 3600
        (tmp_path / "runs").write_text("fail")
        await pods.get("a")  # The token still works, though the plugin does not.
        api.refused_tokens = {"xx"}
        with pytest.raises(EngineError, match="sign in again"):
            await pods.get("a")


@pytest.mark.parametrize("name", REQUESTS)
async def test_requests_that_get_401_together_run_the_plugin_once(tmp_path, name):
    async with connected(tmp_path) as (api, pods):
        api.refused_tokens = {"x"}
        await asyncio.gather(*(REQUESTS[name](pods) for _ in range(5)))
        assert set(api.tokens) == {"x", "xx"}
        api.refused_tokens = {"xx", "xxx"}
        with pytest.raises(EngineError, match="401"):
            await REQUESTS[name](pods)


async def test_a_token_file_is_read_again_after_a_401(tmp_path):
    (token := tmp_path / "token").write_text("old")
    async with connected(tmp_path, {"tokenFile": str(token)}) as (api, pods):
        token.write_text("new")
        api.refused_tokens = {"old"}
        assert await pods.get("a") == POD and api.tokens == ["old", "new"]


@pytest.mark.parametrize("name", REQUESTS)
async def test_a_busy_server_is_asked_again(tmp_path, name):
    async with connected(tmp_path, {"token": "t"}) as (api, pods):
        busy = [(429, {"Retry-After": "0"}), (503, {"Retry-After": "0"})]
        api.busy_answers = [None] * (name == "watch") + busy
        await REQUESTS[name](pods)
        assert len(api.tokens) == 3 + (name == "watch")
        assert len(api.patches) == (name == "annotate")


async def test_the_wait_is_as_long_as_asked_and_bounded_and_a_ping_does_not_fail(tmp_path):
    async with connected(tmp_path, {"token": "t"}, patience=30) as (api, pods):
        api.busy_answers, began = [(429, {"Retry-After": "1"})], time.monotonic()
        await pods.create(POD)
        assert time.monotonic() - began >= 1
        for status, headers in [(429, {"Retry-After": "31"}), (500, {})]:
            api.busy_answers = [(status, headers)]
            with pytest.raises(EngineError, match=str(status)):
                await pods.create(POD)
        api.busy_answers = [(429, {}), (403, {})]
        await pods.ping("a=b")
        with pytest.raises(EngineError, match="403"):
            await pods.ping("a=b")


async def test_a_pod_can_be_evicted_until_it_has_been_in_use_for_a_while(tmp_path, monkeypatch):
    monkeypatch.setenv("TOOLCELL_POD_NAME", "runtime")
    monkeypatch.setenv("TOOLCELL_POD_UID", "1")
    program = Program("a@sha256:1", ("/python",), b"", "", "a:b", (), (), "/launcher", "a")
    spec, config = Spec("tool", "1", program, Limits()), SandboxConfig(engine="kubernetes")
    metadata = pod_for("name", spec, config, {}, "")["metadata"]
    assert metadata["annotations"][SAFE_TO_EVICT] == "true"
    assert metadata["ownerReferences"][0]["controller"] is True

    monkeypatch.setattr(pod, "PROTECT_AFTER_SECONDS", 0.05)
    channel = SimpleNamespace(
        write=None, drain=None, read=asyncio.Event().wait, close=lambda: asyncio.sleep(0)
    )
    receiver = SimpleNamespace(stream_ended=list)
    async with connected(tmp_path, {"token": "t"}) as (api, pods):
        idle, brief, lasting = (pod.Pod(pods, name, channel, receiver, list) for name in "ibl")
        brief.mark_in_use()
        await brief.remove()
        lasting.mark_in_use()
        [(name, patch)] = await until(lambda: asyncio.sleep(0, api.patches))
        assert (name, patch["metadata"]["annotations"][SAFE_TO_EVICT]) == ("l", "false")
        await asyncio.gather(idle.remove(), lasting.remove())


async def test_a_request_that_times_out_says_so(tmp_path, monkeypatch):
    async with connected(tmp_path, {"token": "t"}) as (_, pods):
        monkeypatch.setattr("toolcell_runtime.sandbox.engines.kubernetes.api.REQUEST_SECONDS", 0)
        with pytest.raises(EngineError, match=r"does not answer \(timed out\)"):
            await pods.create(POD)
