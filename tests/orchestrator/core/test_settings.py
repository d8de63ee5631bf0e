import pytest

from toolcell import ConfigError
from toolcell_orchestrator.core.settings import named_settings

AGENTS = """
[agents.support]
model = "openai-chat:llama3:8b"
base_url = "http://127.0.0.1:9/v1"
delegates = ["billing"]
fallback = "anthropic:spare"
max_turns = 7

[agents.billing]
model = "anthropic:big"
tools = ["calculate"]
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv("TOOLCELL_CONFIG", str(tmp_path / "toolcell.toml"))

    def load(text, **overrides):
        (tmp_path / "toolcell.toml").write_bytes(text.encode())
        return named_settings("support", **overrides)

    return load


def test_a_named_agent_has_its_delegates_however_the_file_was_saved(load):
    support = load(AGENTS)
    assert (support.model_name, support.max_turns) == ("llama3:8b", 7)
    assert [(d.name, d.tools) for d in support.delegates] == [("billing", ("calculate",))]
    assert load("\ufeff" + AGENTS.replace("\n", "\r\n")) == support


def test_a_delegate_without_a_model_has_its_delegators(load):
    [billing] = load(AGENTS.replace('model = "anthropic:big"', "")).delegates
    assert (billing.model, billing.base_url.port) == ("openai-chat:llama3:8b", 9)
    assert billing.max_turns == 25


def test_a_delegate_that_lists_no_tools_has_its_delegators(load):
    unlisted = AGENTS.replace('tools = ["calculate"]', "")
    assert load(unlisted, tools=["read_file"]).delegates[0].tools == ("read_file",)
    assert load(unlisted, tools=[]).delegates[0].tools == ()
    assert load(unlisted).delegates[0].tools is None
    assert load(AGENTS, tools=[]).delegates[0].tools == ("calculate",)


def test_one_models_address_is_never_used_for_another(load, monkeypatch):
    monkeypatch.setenv("TOOLCELL_BASE_URL", "http://127.0.0.1:8/v1")
    support = load(AGENTS)
    assert support.base_url.port == 9
    assert support.fallback.base_url is support.delegates[0].base_url is None
    assert load(AGENTS, model="anthropic:other").base_url is None


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("max_turns = 7", "max_turn = 7", r"\[agents.support\]: max_turn: Extra"),
        ("max_turns = 7", "max_turns = 0", "max_turns: Input should be greater than 0"),
        ("max_turns = 7", "options = {tools = []}", "tools cannot be set here"),
        ('"anthropic:big"', '"big"', r"\[agents.billing\]: model: 'big' is not of the form"),
        ('tools = ["calculate"]', 'tools = "calculate"', "tools: Input should be a valid"),
        ('tools = ["calculate"]', 'delegates = ["support"]', "in a circle"),
        ('["billing"]', '["biling"]', r"no \[agents.biling\]. Its agents: support, billing"),
        ("http://127", "127", "base_url: Input should be a valid URL"),
        ("[agents.support]", "[agents]", "a table of its own"),
        ("[agents.support]", "[Agent.support]", r"no section \[Agent\]"),
        ("max_turns = 7", 'name = "other"', "Remove name"),
        ("max_turns = 7", "[agents.support.options]\nmax_turns = 7", "move it out of options"),
        ("max_turns = 7", "react = true\nstrict = true", "strict has no effect"),
        ("max_turns = 7", 'react = true\ntool_choice = "required"', "cannot force a call"),
        ("max_turns = 7", 'api_key_env = ""', "api_key_env: String should have at least"),
    ],
)
def test_a_mistake_is_named(old, new, message, load):
    with pytest.raises(ConfigError, match=message):
        load(AGENTS.replace(old, new))
