"""The warm pool on the machine's Docker engine. Its decisions are in test_pool_logic.py."""

import asyncio
import uuid

import psutil
import pytest

from tests.sandbox.rig import built_in, open_rig, run, until
from toolcell_runtime.images.docker_host import connect
from toolcell_runtime.sandbox import BrokenTool


@pytest.fixture(scope="module")
def client():
    with connect() as client:
        yield client


def containers(client, rig, **filters):
    filters["label"] = f"toolcell.store={rig.store_id}"
    return {found["Id"] for found in client.containers(all=True, filters=filters)}


async def settled(rig, **warm):
    def counts():
        tools = rig.pool.status().tools
        return {name: tool.warm for name, tool in tools.items() if not tool.starting}

    await until(lambda: counts() == warm)


async def test_20_calls_at_once_on_a_pool_of_3_all_finish_apart(tmp_path, client):
    async with open_rig(tmp_path, warm=3) as rig:
        rig.pool.serve([rig.spec()])
        await settled(rig, run_python=3)
        code = "import os; print({}, os.listdir()); open('mine', 'w');"
        calls = await asyncio.gather(*(rig.python(code.format(n)) for n in range(20)))
        assert [call.stdout for call in calls] == [b"%d []\n" % n for n in range(20)]
        used = {call.sandbox_id for call in calls}
        assert len(used) == 20
        assert sum(call.usage.warm for call in calls) == rig.status(rig.spec()).hits == 3
        await settled(rig, run_python=3)
        await until(lambda: len(containers(client, rig)) == 3)
        assert not used & containers(client, rig)
    assert not containers(client, rig)


async def test_warm_containers_keep_to_an_eighth_of_the_hosts_memory(tmp_path):
    async with open_rig(tmp_path, warm=3) as rig:
        rig.pool._engine.memory_bytes = rig.pool.memory_bytes = 8 * 590 * 2**20
        rig.pool.serve([rig.tool("held = b'x' * 200 * 2**20\ndef handle(): pass")])
        await settled(rig, tool=2)


async def test_dead_warm_containers_are_replaced_unseen(tmp_path, client):
    async with open_rig(tmp_path, warm=2) as rig:
        rig.pool.serve([rig.spec()])
        await settled(rig, run_python=2)
        dead = containers(client, rig)
        for name in dead:  # Blocks the loop, so the pool has not heard when the call comes.
            client.kill(name)
        call = await rig.python("print(1)")
        assert (call.outcome, call.sandbox_id in dead) == ("OK", False)
        await settled(rig, run_python=2)
        client.kill(dead := (containers(client, rig, status="running") - {call.sandbox_id}).pop())
        await until(
            lambda: dead not in containers(client, rig) and rig.status(rig.spec()).warm == 2
        )


async def test_a_tool_that_fails_to_load_shows_why_and_recovers(tmp_path):
    (data := tmp_path / "data").mkdir()
    async with open_rig(tmp_path / "home", warm=1) as rig:
        source = "open('/data/in/needed')\ndef handle(): pass"
        spec = rig.tool(source, folders=(("in", str(data)),))
        rig.pool.serve([spec])
        assert "FileNotFoundError" in await until(lambda: rig.status(spec).problem)
        (data / "needed").touch()
        await until(lambda: not rig.status(spec).problem)
        assert (await rig.call(spec)).outcome == "OK"


async def test_imports_that_hang_or_an_image_that_is_gone_say_so(tmp_path):
    async with open_rig(tmp_path, start_seconds=3) as rig:
        with pytest.raises(BrokenTool, match="toolcell build"):
            await rig.call(rig.spec(program={"image": "sha256:" + "0" * 64}))
        with pytest.raises(BrokenTool, match="time limit of 3 s"):
            await rig.call(rig.tool("import time; time.sleep(60)"))


async def test_abandoned_takes_and_calls_leave_nothing(tmp_path, client):
    async with open_rig(tmp_path, warm=0) as rig:
        rig.pool.serve([rig.spec()])
        running = asyncio.Event()
        code = "import time; print(1); time.sleep(60)"
        tasks = [asyncio.create_task(rig.python(code, watch=lambda _: running.set()))]
        await running.wait()
        tasks += [asyncio.create_task(rig.python(code)) for _ in range(6)]
        await asyncio.sleep(0.05)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await until(lambda: rig.status(rig.spec())[:3] == (0, 0, 0) and not containers(client, rig))


async def test_closing_during_starts_leaves_nothing(tmp_path, client):
    async with open_rig(tmp_path) as rig:
        rig.pool.serve([rig.spec()])
        await asyncio.sleep(0.01)
    assert not containers(client, rig)


async def test_the_sweep_takes_only_dead_instances_of_its_own_store(tmp_path, client):
    def leftover(store, instance):
        labels = {"toolcell.store": store, "toolcell.instance": instance}
        return client.create_container(built_in("run_python").image, "true", labels=labels)["Id"]

    store, other = uuid.uuid4().hex, uuid.uuid4().hex
    dead, foreign = leftover(store, "dead"), leftover(other, "dead")
    try:
        async with (
            open_rig(tmp_path, store_id=store, instance_id="a", live={"a", "b", "dead"}) as first,
            first.sandbox() as workspace,
        ):
            assert dead in containers(client, first)
            async with open_rig(tmp_path, store_id=store, instance_id="b", live={"a", "b"}):
                await until(lambda: dead not in containers(client, first))
            assert (await run(workspace, "print(1)")).stdout == b"1\n"
    finally:
        client.remove_container(foreign)  # Fails if it was swept.


async def test_requests_about_many_containers_leave_no_socket_open(tmp_path):
    async with open_rig(tmp_path, warm=0) as rig:
        before = psutil.Process().num_fds()
        for _ in range(30):
            await rig.pool._engine.sweep(uuid.uuid4().hex)
        assert psutil.Process().num_fds() < before + 5
