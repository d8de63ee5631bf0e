"""What needs no cluster."""

import tomllib

import pytest
from pydantic import ValidationError

from tests.deploy.conftest import DEPLOY
from toolcell_runtime.app.config import Config
from toolcell_runtime.core.limits import Limits
from toolcell_runtime.images import Program
from toolcell_runtime.sandbox import BrokenTool, SandboxConfig, Spec
from toolcell_runtime.sandbox.engines.kubernetes.manifest import pod_for
from toolcell_runtime.sandbox.kubernetes_config import KubernetesConfig


def pod(image="tools@sha256:1", folders=()):
    variables = (("LD_PRELOAD", "/authors.so"),)
    program = Program(image, ("/python",), b"", "", "a:b", (), variables, "/launcher", image)
    spec = Spec("_tool_", "1", program, Limits(), folders)
    return pod_for("name", spec, SandboxConfig(engine="kubernetes"), {}, "certificate")["spec"]


@pytest.mark.parametrize("path", ["compose/config/toolcell.toml", "kubernetes/toolcell.toml"])
def test_the_shipped_settings_are_valid(path):
    assert Config.model_validate(tomllib.loads((DEPLOY / path).read_text())).server.certificate


@pytest.mark.parametrize(
    "canary", ["127.0.0.1:80", "[::ffff:127.0.0.1]:80", "0.0.0.0:80", "name:80", "192.0.2.1:0"]
)
def test_a_canary_that_could_show_nothing_is_refused(canary):
    with pytest.raises(ValidationError):
        KubernetesConfig(canaries=[canary])


def test_canaries_are_those_named_else_the_api_server(monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "2001:db8::1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "443")
    assert KubernetesConfig().canary_addresses() == [("2001:db8::1", 443)]
    assert KubernetesConfig(canaries=["192.0.2.1:80"]).canary_addresses() == [("192.0.2.1", 80)]


def test_only_an_image_named_by_digest_is_pulled():
    assert {each["imagePullPolicy"] for each in pod()["containers"]} == {"IfNotPresent"}
    assert {each["imagePullPolicy"] for each in pod("toolcell/base:1")["containers"]} == {"Never"}


def test_an_images_variables_do_not_reach_the_launcher():
    assert pod()["containers"][0]["env"] == [{"name": "LD_PRELOAD", "value": ""}]


def test_a_folder_is_a_claim_and_never_a_path_on_the_node():
    volume = pod(folders=(("notes", "claim:notes"),))["volumes"][-1]
    assert volume["persistentVolumeClaim"] == {"claimName": "notes", "readOnly": True}
    with pytest.raises(BrokenTool, match="claim:NAME"):
        pod(folders=(("notes", "/etc"),))
