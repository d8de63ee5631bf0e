"""The fork engine's pure parts, and the advice that names it."""

import pytest
from pydantic import ValidationError

from tests.sandbox.memory_engine import MemoryEngine, memory_pool, memory_spec
from tests.sandbox.virtual_time import in_virtual_time
from toolcell_images.guest.fork import cgroups
from toolcell_runtime.sandbox import SandboxConfig
from toolcell_runtime.sandbox.pool.shortage import Shortage


def test_forking_is_refused_together_with_a_runtime():
    assert SandboxConfig(engine="docker", runtime="runsc").runtime == "runsc"
    with pytest.raises(ValidationError, match='cannot run sandboxes under runtime = "runsc"'):
        SandboxConfig(engine="fork", runtime="runsc")


def test_a_cgroup_file_that_the_kernel_lacks_is_an_error_and_is_not_made(tmp_path):
    (tmp_path / "memory.max").touch()
    cgroups.write(bytes(tmp_path / "memory.max"), b"1")
    with pytest.raises(FileNotFoundError):
        cgroups.write(bytes(tmp_path / "memory.swap.max"), b"0")


@pytest.mark.parametrize(("gap", "engine", "times"), [(1, "fork", 1), (3, "fork", 0), (1, "", 0)])
def test_the_advice_is_given_once_and_only_for_a_lasting_shortage(gap, engine, times):
    shortage = Shortage(engine)
    logged = [text for miss in range(100) if (text := shortage.record_miss(miss * gap))]
    assert len(logged) == times
    assert ('engine = "fork"' in shortage.advice(100 * gap)) == bool(times)
    assert shortage.advice(100 * gap + 601) == ""


def test_more_forks_are_kept_warm_unless_the_operator_says_how_many():
    settings = [{}, {"engine": "fork"}, {"engine": "fork", "warm": 32}]
    assert [SandboxConfig(**each).warm for each in settings] == [32, 128, 32]


@pytest.mark.parametrize(
    ("settings", "advised"),
    [({}, True), ({"runtime": "runsc"}, False)],
)
@in_virtual_time
async def test_a_dry_pool_names_the_fork_engine_where_it_can_be_used(settings, advised, caplog):
    async with memory_pool(MemoryEngine(), warm=0, **settings) as pool:
        for _ in range(40):
            pool.retire(await pool.take(memory_spec()))
        assert ('engine = "fork"' in pool.status().advice) == advised
    assert caplog.text.count('engine = "fork"') == advised
