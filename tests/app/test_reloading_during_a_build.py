"""A restriction in toolcell.toml does not wait for an image that a reload is building."""

import asyncio
from types import SimpleNamespace

import pytest

from tests.calls.test_runner import RULE, outcome, runtime, tools, until  # noqa: F401
from tests.sandbox.memory_engine import PROGRAM
from toolcell_runtime import images
from toolcell_runtime.app import config, config_files, reloading


@pytest.fixture
async def site(runtime, tools, tmp_path, monkeypatch):  # noqa: F811
    built, path = asyncio.Event(), tmp_path / "toolcell.toml"

    async def resolve(contracts, *_):
        await built.wait()
        return {contract.name: PROGRAM for contract in contracts}

    def write(text):
        """In one step, since the reloader does not wait here for a file to be finished."""
        draft = path.with_suffix(".new")
        draft.write_text(f'tool_folders = ["{tools[0].folder.parent}"]\n{text}')
        draft.replace(path)

    async def edit(text):
        """Returns once the snapshot has changed."""
        before = runtime.live.current
        write(text)
        await until(lambda: runtime.live.current is not before)

    async def outcomes(*texts):
        return [outcome(await runtime.call(text)) for text in texts]

    monkeypatch.setattr(images, "resolve", resolve)
    monkeypatch.setattr(config_files, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(reloading, "_SLOW_LOAD_SECONDS", 0)
    monkeypatch.setattr(reloading, "_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(reloading, "_SHARE_OF_A_CORE", 1)
    write(deny("old"))
    files = config_files.ConfigFiles(path, config.load(path), tmp_path)
    reloader = reloading.Reloader(files, runtime.live, runtime.store, shared=False)
    built.set()
    await reloader.load()
    built.clear()
    watching = asyncio.create_task(reloader.watch())
    yield SimpleNamespace(
        live=runtime.live, reloader=reloader, built=built, write=write, edit=edit, outcomes=outcomes
    )
    watching.cancel()


def deny(text):
    return RULE.format(text=text, effect="deny")


async def test_each_edit_restricts_at_once_and_lifts_nothing_until_it_has_loaded(site):
    await site.edit(deny("first"))
    assert await site.outcomes("old", "first", "second") == ["DENIED", "DENIED", "OK"]
    await site.edit("grants.login = { pin = false, requires_approval = true }" + deny("second"))
    assert await site.outcomes("old", "first", "second") == ["DENIED", "PENDING_APPROVAL", "DENIED"]
    await site.edit('roles.few.tools = ["spare"]\ncallers.local.role = "few"')
    assert await site.outcomes("second") == ["DENIED"]
    await site.edit(deny("second"))

    denies_second = []

    def note(_, new):
        policies = [new.policy, new.upcoming.policy] if new.upcoming else [new.policy]
        denies_second.append(any("second" in each.config.rules[0].when for each in policies))

    site.live.subscribe(note)
    site.built.set()
    await until(lambda: not site.live.current.upcoming)
    assert len(denies_second) > 1 and all(denies_second)
    assert await site.outcomes("old", "first", "second") == ["OK", "OK", "DENIED"]


async def test_a_rule_that_does_not_fit_its_tools_restricts_nothing(site):
    await site.edit(deny("first"))
    site.write(deny("first").replace("args.text", "args.txet"))
    await until(lambda: "txet" in site.reloader._latest.rules[0].when)
    site.built.set()
    await until(lambda: "txet" in site.reloader.problem)
    assert await site.outcomes("first", "second") == ["DENIED", "OK"]
