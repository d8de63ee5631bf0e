import pytest
import trustme

from tests.actions import token_for
from tests.harness import serving
from tests.orchestrator.scripted import ScriptedModel

CONFIG = """
[sandbox]
engine = "fork"
warm = 2

[roles.everything]
tools = ["calculate", "run_python", "run_shell"]

[roles.service]
tools = ["calculate", "run_python"]

[roles.sums]
tools = ["calculate"]

[roles.reviewer]
rights = ["approve"]

[callers]
ana.role = "everything"
ben.role = "sums"
service.role = "service"
maria.role = "reviewer"

[[rules]]
name = "review"
tools = ["calculate"]
when = "args.expression.startsWith('1000')"
effect = "require_approval"

[agents.helper]
description = "Helps."
model = "openai-chat:scripted"
base_url = "{url}"
retries = 0

[agents.other]
model = "anthropic:scripted"
base_url = "{url}"
"""


@pytest.fixture(scope="package")
def model():
    with ScriptedModel() as scripted:
        yield scripted


@pytest.fixture(scope="package")
def site(tmp_path_factory, model):
    with serving(tmp_path_factory.mktemp("servers"), CONFIG.format(url=model.url)) as rt:
        yield rt


@pytest.fixture(scope="package")
def tokens(site):
    return {name: token_for(site, name) for name in ("ana", "ben", "service", "maria")}


@pytest.fixture(scope="package")
def tls(tmp_path_factory):
    """The flags for a certificate of localhost, and the file of the authority that signed it."""
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    issued = authority.issue_cert("localhost", "127.0.0.1")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    issued.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    issued.private_key_pem.write_to_path(folder / "key.pem")
    return ["--certificate", folder / "cert.pem", "--key", folder / "key.pem"], folder / "ca.pem"
