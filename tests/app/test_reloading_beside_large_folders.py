"""A tool folder that is slow to look at delays neither a change of settings nor SIGHUP."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from tests.calls.test_runner import until
from toolcell_runtime.app import config_files, reloading
from toolcell_runtime.app.config import Config
from toolcell_runtime.app.config_files import ConfigFiles


@pytest.fixture
async def watching(tmp_path, monkeypatch):
    monkeypatch.setattr(reloading, "_SHARE_OF_A_CORE", 1e-12)  # As if each look took very long.
    (path := tmp_path / "toolcell.toml").write_text("")
    live = SimpleNamespace(subscribe=lambda _: None)
    files = ConfigFiles(path, Config(), tmp_path)
    reloader, applied = reloading.Reloader(files, live, None, shared=False), []

    async def apply(config, progress):
        applied.append(config)

    monkeypatch.setattr(reloader, "_apply", apply)
    await reloader.load()
    assert reloader._next_look_at > time.monotonic() + 3600
    task = asyncio.create_task(reloader.watch())
    yield SimpleNamespace(path=path, reloader=reloader, applied=applied)
    task.cancel()


async def test_a_new_rule_does_not_wait_for_the_next_look_at_the_tools(watching):
    watching.path.write_text('[[rules]]\nname = "no"\nwhen = "true"\neffect = "deny"\n')
    await until(lambda: watching.applied[-1].rules)
    assert watching.applied[-1].rules[0].effect == "deny"


async def test_a_forced_reload_waits_for_no_pause(watching, monkeypatch):
    monkeypatch.setattr(reloading, "_PAUSE_SECONDS", 3600)
    for count in (2, 3):
        watching.reloader.force()
        await until(lambda count=count: len(watching.applied) == count)


async def test_sighup_does_not_wait_for_the_file_to_stop_changing(watching, monkeypatch):
    monkeypatch.setattr(config_files, "_QUIET_SECONDS", 3600)
    watching.path.write_text('[[rules]]\nname = "no"\nwhen = "true"\neffect = "deny"\n')
    watching.reloader.on_sighup()
    await until(lambda: watching.applied[-1].rules)


def test_a_virtual_environment_is_not_looked_at(tmp_path):
    for name in ("handler.py", "lib/a.py", "venv/pyvenv.cfg", "venv/top.py", "venv/lib/b.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    seen = {name.removeprefix(f"{tmp_path}/") for name in config_files.stamps([tmp_path])}
    assert seen == {"handler.py", "lib/a.py", "venv/pyvenv.cfg"}
