import pytest

from toolcell import ConfigError
from toolcell.endpoint import is_loopback
from toolcell_runtime.app.config import load
from toolcell_runtime.core.errors import SetupError

CLEAN = 'tool_folders = ["tools"]\n\n[limits]\ntime_seconds = 5\n'


def loaded(tmp_path, content):
    (path := tmp_path / "toolcell.toml").write_bytes(content)
    return load(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_any_way_of_saving_gives_the_same_settings(tmp_path, encoding, newline):
    config = loaded(tmp_path, CLEAN.replace("\n", newline).encode(encoding))
    assert (config.tool_folders, config.limits.time_seconds) == ((tmp_path / "tools",), 5)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.encode("utf-16"), "Save it as UTF-8"),
        (b"[limits\n", "line 1"),
        (b"a = " + b"[" * 5000, "not valid TOML"),
        (b"[Limits]\n", "Did you mean limits"),
        (b"[grants.x.limits]\nmemory = 1\n", "grants.x.limits.memory.*Did you mean memory_mib"),
        (b"[limits]\ntool_folders = []\n", "Move it above"),
        (b"[limits]\nmemory_mib = 1\n", "limits.memory_mib.*32"),
    ],
)
@pytest.mark.usefixtures("deep_recursion")
def test_a_fault_is_named(tmp_path, content, cause):
    with pytest.raises((ConfigError, SetupError), match=cause):
        loaded(tmp_path, content)


@pytest.mark.parametrize(
    ("address", "plain_text"),
    [
        ("127.0.0.1:1", True),
        ("[::1]:1", True),
        ("dns:///localhost:1", True),
        ("127.0.0.1.example:1", False),
        ("localhost.example:1", False),
        ("dns://127.0.0.1/example:1", False),
        ("192.0.2.1:1", False),
    ],
)
def test_a_token_goes_in_plain_text_only_over_loopback(address, plain_text):
    assert is_loopback(address) == plain_text
