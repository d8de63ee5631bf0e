"""Azure, Bedrock and Vertex through their SDKs' clients, on mocks with made-up credentials."""

import re
import sys
from pathlib import Path

import pytest
from azure.core.credentials import AccessToken
from azure.core.exceptions import ClientAuthenticationError
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials as AwsCredentials
from google.auth.credentials import Credentials as GoogleCredentials
from google.auth.exceptions import DefaultCredentialsError

from tests.orchestrator.models.providers import PROVIDERS, MockProvider, aws_frame
from tests.orchestrator.scripted import Verbatim, call
from toolcell import ConfigError
from toolcell_orchestrator import ModelError
from toolcell_orchestrator.core.errors import ErrorKind
from toolcell_orchestrator.core.settings import agent_settings

ADDRESSES = {
    "azure": "AZURE_OPENAI_ENDPOINT",
    "azure-chat": "AZURE_OPENAI_ENDPOINT",
    "bedrock": "ANTHROPIC_BEDROCK_BASE_URL",
    "vertex": "ANTHROPIC_VERTEX_BASE_URL",
}


@pytest.fixture
def cloud(request, monkeypatch):
    """A mock of one cloud, at the address in that cloud's own variable."""
    with MockProvider(request.param, [[call("a")], "Done."]) as mock:
        mock.root = mock.settings()["base_url"]
        monkeypatch.setenv(ADDRESSES[request.param], mock.root)
        yield mock
        assert not mock.refusals


def on(*clouds):
    return pytest.mark.parametrize("cloud", clouds, indirect=True)


@on("azure-chat")
@pytest.mark.parametrize(
    ("prefix", "url", "version", "path"),
    [
        ("azure", "/", "", "/openai/v1/responses?api-version=v1"),
        ("azure-chat", "", "", "/openai/v1/chat/completions?api-version=v1"),
        ("azure", "/openai/v1/", "2024", "/openai/v1/responses?api-version=v1"),
        ("azure", "/openai/responses?api-version=2025", "", "/openai/responses?api-version=2025"),
        ("azure-chat", "", "2024", "/openai/deployments/d/chat/completions?api-version=2024"),
        *(
            (prefix, f"/openai/deployments/e{end}?api-version=2024", "", path)
            for path in ["/openai/deployments/e/chat/completions?api-version=2024"]
            for prefix, end in [("azure-chat", "/chat/completions"), ("openai-chat", "")]
        ),
    ],
)
async def test_azure_takes_each_form_of_address(
    prefix, url, version, path, cloud, agent_with, monkeypatch
):
    monkeypatch.setenv("OPENAI_API_VERSION", version)
    cloud.provider = PROVIDERS[prefix]
    agent = agent_with(
        model=f"{prefix}:d",
        base_url=cloud.root + url,
        api_key_env="MOCK_KEY",
        max_output_tokens=500,
    )
    assert (await agent.run("Go.")).text == "Done."
    assert {(r.path, r.headers["api-key"]) for r in cloud.requests} == {(path, "made-up-key")}
    limit = "max_output_tokens" if prefix == "azure" else "max_completion_tokens"
    assert cloud.requests[-1].body[limit] == 500


@on("azure")
@pytest.mark.parametrize(
    ("variable", "header", "value"),
    [("API_KEY", "api-key", "mine"), ("AD_TOKEN", "authorization", "Bearer mine")],
)
async def test_azure_gets_its_own_key_and_nothing_of_openais(
    variable, header, value, cloud, agent_with, monkeypatch
):
    monkeypatch.setenv(f"AZURE_OPENAI_{variable}", "mine\n")
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "secret")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: secret")
    await agent_with(model="azure:d").run("Go.")
    assert cloud.requests[0].headers[header] == value
    assert "secret" not in str(cloud.requests[0].headers)
    assert f"AZURE_OPENAI_{variable}" in agent_settings({"model": "azure:d"}).key_variables


@on("azure")
async def test_azure_signs_in_with_entra_id_when_it_has_no_key(cloud, agent_with, monkeypatch):
    class Credential:
        signed_in = True

        def get_token(self, scope, **_):
            if not self.signed_in:
                raise ClientAuthenticationError("run az login")
            return AccessToken(f"for {scope}", 2**40)

    monkeypatch.setattr("azure.identity.DefaultAzureCredential", Credential)
    await agent_with(model="azure:d").run("Go.")
    sent = cloud.requests[0].headers["authorization"]
    assert sent == "Bearer for https://cognitiveservices.azure.com/.default"
    Credential.signed_in = False
    with pytest.raises(ModelError, match="could not sign in: run az login"):
        await agent_with(model="azure:d").run("Go.")


@on("bedrock")
@pytest.mark.parametrize("stream", [True, False])
async def test_bedrock_requests_are_signed(stream, cloud, agent_with, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "MADEUP")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "made-up")
    assert (await agent_with(model="bedrock:eu.claude-v1:0", stream=stream).run("Go.")).completed
    request = cloud.requests[-1]
    assert request.path == "/model/eu.claude-v1:0/invoke" + "-with-response-stream" * stream
    assert "cache_control" in request.items[-1]["content"][-1]
    assert not cloud.objections

    names, signature = re.findall(
        r"(?:Headers|Signature)=([^,]+)", request.headers["authorization"]
    )
    headers = {name: request.headers[name] for name in names.split(";")}
    received = AWSRequest("POST", cloud.root + request.path, headers, request.data)
    received.context["timestamp"] = request.headers["x-amz-date"]
    signer = SigV4Auth(AwsCredentials("MADEUP", "made-up"), "bedrock", "eu-west-1")
    text = signer.string_to_sign(received, signer.canonical_request(received))
    assert signer.signature(text, received) == signature


@on("bedrock")
async def test_bedrock_without_credentials_says_so(cloud, agent_with, monkeypatch):
    # The SDK keeps one session, with its credentials, for each region.
    monkeypatch.setenv("AWS_REGION", "eu-west-3")
    with pytest.raises(ModelError, match=r"could not sign in.*AWS credentials"):
        await agent_with(model="bedrock:m").run("Go.")
    assert not cloud.requests


def exception(kind, message):
    return aws_frame({":message-type": "exception", ":exception-type": kind}, {"message": message})


@on("bedrock")
@pytest.mark.parametrize(
    ("stream", "kind"),
    [
        (exception("throttlingException", "Too many tokens, please wait."), ErrorKind.TRANSIENT),
        (exception("validationException", "Malformed input request"), ErrorKind.PERMANENT),
        (exception("modelStreamErrorException", "Oops")[:-4] + b"0000", ErrorKind.TRANSIENT),
    ],
    ids=["throttled", "invalid", "damaged"],
)
async def test_errors_inside_bedrocks_stream_are_told_apart(stream, kind, cloud, agent_with):
    cloud.play([Verbatim(stream)])
    with pytest.raises(ModelError) as raised:
        await agent_with(**cloud.settings(retries=0)).run("Go.")
    assert raised.value.kind is kind


@on("vertex")
@pytest.mark.parametrize(("stream", "method"), [(True, "streamRawPredict"), (False, "rawPredict")])
async def test_vertex_uses_googles_default_credentials(
    stream, method, cloud, agent_with, monkeypatch
):
    class Credentials(GoogleCredentials):
        def refresh(self, request):
            self.token = "made-up-token"

    def missing(**_):
        raise DefaultCredentialsError("none were found")

    monkeypatch.setattr("google.auth.default", lambda **_: (Credentials(), None))
    assert (await agent_with(model="vertex:claude@1", stream=stream).run("Go.")).completed
    request = cloud.requests[-1]
    place = "/v1/projects/shop/locations/europe-west1"
    assert request.path == f"{place}/publishers/anthropic/models/claude@1:{method}"
    assert request.headers["authorization"] == "Bearer made-up-token"
    assert not cloud.objections

    monkeypatch.setattr("google.auth.default", missing)
    with pytest.raises(ModelError, match="could not sign in: none were found"):
        await agent_with(model="vertex:m").run("Go.")


@on("azure", "bedrock", "vertex")
async def test_another_address_gets_only_the_key_named_for_it(cloud, agent_with, monkeypatch):
    for name in ("AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN", "AWS_BEARER_TOKEN_BEDROCK"):
        monkeypatch.setenv(name, "secret")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "secret")
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "Authorization: secret\nX-Gateway: secret")
    with MockProvider(cloud.name, ["Done."]) as other:
        with pytest.raises(ConfigError, match=ADDRESSES[cloud.name]):
            agent_with(**other.settings(api_key_env=None))
        await agent_with(**other.settings()).run("Go.")
    assert "made-up-key" in str(other.requests[0].headers)
    assert "secret" not in str(other.requests[0].headers)


@pytest.mark.parametrize(
    ("prefix", "variable"),
    [
        ("azure", "AZURE_OPENAI_ENDPOINT"),
        ("bedrock", "AWS_REGION"),
        ("vertex", "CLOUD_ML_REGION"),
        ("vertex", "ANTHROPIC_VERTEX_PROJECT_ID"),
    ],
)
async def test_a_missing_setting_is_named(prefix, variable, agent_with, monkeypatch):
    monkeypatch.delenv(variable, raising=False)
    with pytest.raises(ConfigError, match=variable):
        agent_with(model=f"{prefix}:m")


@on("azure", "bedrock", "vertex")
async def test_a_missing_package_is_named(cloud, agent_with, monkeypatch):
    for module in ("azure.identity", "botocore.exceptions", "google.auth.exceptions"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ConfigError, match=rf"install toolcell\[{cloud.name}\]"):
        agent_with(model=f"{cloud.name}:m")


@on("azure", "bedrock", "vertex")
async def test_the_guides_settings_are_enough(cloud, agent_with, monkeypatch):
    guide = (Path(__file__).parents[3] / "docs/guides/models.md").read_text()
    [example] = [block for block in guide.split("```") if f"--model {cloud.name}:" in block]
    for name in ("AWS_REGION", "CLOUD_ML_REGION", "ANTHROPIC_VERTEX_PROJECT_ID"):
        monkeypatch.delenv(name)
    for name, value in re.findall(r"export (\w+)=(\S+)", example):
        monkeypatch.setenv(name, cloud.root if name == ADDRESSES[cloud.name] else value)
    key = {} if cloud.name == "azure" else {"api_key_env": "MOCK_KEY"}
    agent = agent_with(model=re.search(r"--model (\S+)", example)[1], **key)
    assert (await agent.run("Go.")).text == "Done."
