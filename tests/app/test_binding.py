"""A state folder is not served under fewer rules, or with another store, unless someone says so."""

import shutil
from pathlib import Path

import pytest

from tests.harness import Site
from tests.new_stores import write_empty_store
from tests.postgres import postgres
from tests.store.calls import pending
from toolcell import configuration
from toolcell_runtime.app import binding
from toolcell_runtime.app import config as configs
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.store import keys, open_store

DENY = '[[rules]]\nname = "no-shell"\ntools = ["run_shell"]\neffect = "deny"\n'
REVIEW = '[[rules]]\nname = "review"\ntools = ["calculate"]\neffect = "require_approval"\n'


def test_commands_in_another_folder_neither_lift_rules_nor_end_waiting_calls(tmp_path):
    own = Site(tmp_path / "own", DENY + REVIEW)
    empty = Site(tmp_path / "empty", None, home=own.home)
    shell = ("call", "run_shell", '{"command": "echo $((6 * 7))"}')
    own.start()
    waiting = own.client().call("calculate", {"expression": "1"})
    own.stop()

    for command in (shell, ("serve",), ("approvals", "approve", waiting.call_id)):
        refused = empty.cli(*command)
        assert refused.returncode == 1 and f"--config {own.config}" in refused.stderr
    assert waiting.call_id in empty.cli("approvals", "list").stdout
    assert "OK" in empty.cli("--config", own.config, "approvals", "approve", waiting.call_id).stdout
    assert empty.cli("adopt").returncode == 0
    assert empty.cli(*shell).stdout.startswith("42\n")


@pytest.fixture(scope="module")
def server():
    with postgres() as server:
        yield server


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("TOOLCELL_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("TOOLCELL_CONFIG", raising=False)
    return tmp_path / "home"


@pytest.fixture
def start(tmp_path, home, monkeypatch):
    """Does what a runtime does as it starts, in a trusted folder with this toolcell.toml."""

    async def start(folder, text=None, lasting=True):
        if not home.exists():
            write_empty_store(home)
        (folder := tmp_path / folder).mkdir(exist_ok=True)
        monkeypatch.chdir(folder)
        if text is not None:
            (folder / "toolcell.toml").write_text(text)
            configuration.trust(folder / "toolcell.toml", home)
        config = configs.load(path := configuration.find())
        binding.check_configuration(path, home)
        binding.check_store(config.store, home)
        async with open_store(config.store, home) as store:
            await binding.bind(path, config, home, store, lasting=lasting)
            settings = config.model_dump(mode="json", exclude_defaults=True, exclude={"store"})
            await store.ledger.record_event("configuration.loaded", "", {"settings": settings})
            return store.id

    return start


@pytest.mark.parametrize(
    ("other", "lifted"),
    [
        (None, "rules"),
        ("", "rules"),
        (REVIEW, "rules"),
        (DENY.replace("deny", "allow"), "rules"),
        (DENY + "[store]\nbody_days = 1", "store"),
    ],
)
async def test_another_folders_file_must_keep_the_guards(other, lifted, start):
    await start("own", DENY)
    with pytest.raises(SetupError, match=f"its {lifted} would no longer apply"):
        await start("other", other)
    await start("copy", DENY + "[sandbox]\nwarm = 1")


async def test_a_file_may_be_edited_and_folders_without_guards_may_take_turns(start):
    await start("own", DENY)
    await start("own", "tool_folders = ['tools']")
    await start("empty")
    await start("other", "tool_folders = ['mine']")


@pytest.mark.parametrize("lost", ["own/toolcell.toml", "home/served.json"])
async def test_the_store_itself_knows_its_rules(lost, start, tmp_path, home):
    await start("own", DENY)
    (tmp_path / lost).unlink()
    for other in (None, REVIEW):
        with pytest.raises(SetupError, match="rule no-shell"):
            await start("other", other)
    binding.adopt(configuration.find(), home)
    await start("other")


@pytest.mark.parametrize("named", [False, True])
async def test_an_emptied_file_is_refused_until_it_is_adopted(named, start, home, monkeypatch):
    if named:
        monkeypatch.setenv("TOOLCELL_CONFIG", "toolcell.toml")
    await start("own", "tool_folders = ['tools']")
    await start("own", "")  # Nothing was restricted.
    for _ in range(2):  # Adopting does not excuse the next accident.
        await start("own", DENY)
        for text in ("", "# A comment\n"):
            with pytest.raises(SetupError, match=r"has no settings.*rule no-shell.*adopt"):
                await start("own", text)
        binding.adopt(configuration.find(), home)
        await start("own")
        await start("own")


async def test_the_examples_can_be_followed_in_turn(start, monkeypatch):
    monkeypatch.setenv("FINNHUB_API_KEY", "not-a-real-key")
    for name in ("weather", "stocks", "search"):
        example = Path(__file__).parents[2] / "examples" / name / "toolcell.toml"
        await start(name, example.read_text())
    await start("empty")


@pytest.mark.parametrize(
    "line",
    [
        "requires_approval = true",
        "limits.time_seconds = 1",
        "max_concurrency = 1",
        "pin = {image = 'a', contract = 'b', code = 'c'}",
    ],
)
async def test_what_a_grant_restricts_must_be_kept(line, start):
    await start("own", f"[grants.pay]\nretries = 1\n{line}")
    with pytest.raises(SetupError, match=r"its grants\.pay\.\w+ would no longer apply"):
        await start("empty")
    await start("copy", f"[grants.pay]\n{line}")


async def test_a_waiting_call_keeps_its_grant(start, home):
    await start("own", "[grants.pay]\npin = false")
    async with open_store(configs.Config().store, home) as store:
        await pending(store)
    with pytest.raises(SetupError, match="could lose their tools"):
        await start("empty")
    await start("copy", "[grants.pay]\npin = false")


async def test_a_moved_project_is_told_to_adopt(start, tmp_path, home):
    await start("own", "tool_folders = ['tools']")
    async with open_store(configs.Config().store, home) as store:
        await pending(store)
    (tmp_path / "own").rename(tmp_path / "moved")
    with pytest.raises(SetupError, match=r"own/toolcell.toml, which is gone.*adopt.*--config"):
        await start("moved")
    binding.adopt(configuration.find(), home)
    await start("moved")


async def test_a_waiting_call_keeps_its_tool_folders_even_without_rules(start, home):
    await start("own", "tool_folders = ['tools']")
    async with open_store(configs.Config().store, home) as store:
        await pending(store)
    with pytest.raises(SetupError, match="could lose their tools"):
        await start("empty")
    await start("other", f"tool_folders = ['{home.parent}/own/tools', 'more']")


async def test_a_file_named_for_one_command_does_not_displace_the_rules(start, monkeypatch):
    await start("own", DENY)
    with monkeypatch.context() as named:
        named.setenv("TOOLCELL_CONFIG", "toolcell.toml")
        await start("lax", "sandbox.warm = 1", lasting=False)
    with pytest.raises(SetupError, match="rules"):
        await start("empty")
    await start("own")


async def test_a_file_that_is_not_trusted_is_never_obeyed_from_elsewhere(start, tmp_path, home):
    await start("stranger")
    (tmp_path / "stranger/toolcell.toml").write_text(DENY)
    assert binding.Binding.of(home).file(home) is None
    configuration.trust(tmp_path / "stranger/toolcell.toml", home)
    assert binding.Binding.of(home).file(home) == tmp_path / "stranger/toolcell.toml"


@pytest.mark.parametrize(
    "database", ["sqlite", pytest.param("postgres", marks=pytest.mark.postgres)]
)
async def test_a_misspelt_or_omitted_url_starts_no_empty_store(database, start, home, request):
    right, wrong = "sqlite:///data/calls.db", "sqlite:///dta/calls.db"
    if database == "postgres":
        right, wrong = (request.getfixturevalue("server").create_database() for _ in range(2))
    keys.make_missing(home / "keys")
    section = f"[store]\nkeys = '{home}/keys'\nurl = '{{}}'"
    first = await start("own", section.format(right))
    for text in (section.format(wrong), ""):
        with pytest.raises(SetupError, match="holds no store"):
            await start("own", text)
    assert not [*home.glob("*.db"), *home.parent.glob("own/dta")]
    assert await start("own", section.format(right)) == first
    binding.adopt(configuration.find(), home)
    assert await start("own", section.format(wrong)) != first


async def test_a_store_that_is_gone_is_not_silently_made_again(start, home):
    first = await start("empty")
    shutil.move(home / "toolcell.db", home / "aside")
    with pytest.raises(SetupError, match="holds no store"):
        await start("empty")
    shutil.move(home / "aside", home / "toolcell.db")
    assert await start("empty") == first
