"""What Inspect's checks leave out."""

import asyncio

import pytest
from inspect_ai import Task, eval_async
from inspect_ai.dataset import Sample
from inspect_ai.solver import solver
from inspect_ai.tool import bash_session, text_editor
from inspect_ai.util import SandboxTimeoutError, SandboxUnavailableError

from toolcell.integrations.inspect_ai import ToolcellSandboxEnvironment

# Inspect looks for leftover processes with `ps`, and passes if the image has none.
SLEEPERS = ["sh", "-c", "cat /proc/[0-9]*/comm | grep -c sleep"]


@pytest.fixture
async def box():
    environments = await ToolcellSandboxEnvironment.sample_init("checks", "run_python", {})
    yield environments["default"]
    await ToolcellSandboxEnvironment.sample_cleanup("checks", None, environments, False)
    with pytest.raises(SandboxUnavailableError, match="closed"):
        await environments["default"].exec(["true"])


async def test_a_timeout_kills_the_command_s_processes_and_no_others(box):
    await box.exec(["sh", "-c", "sleep 99 &"])
    with pytest.raises(SandboxTimeoutError) as late:
        await box.exec(["sh", "-c", "echo so far; sleep 99 & sleep 99"], timeout=1)
    assert late.value.truncated_output == "so far\n"
    assert (await box.exec(SLEEPERS)).stdout == "1\n"


async def test_commands_keep_their_folder_variables_and_input_to_themselves(box):
    async def show(name):
        await box.write_file(f"{name}/file", "")
        command = ["sh", "-c", 'echo "${PWD##*/} $NAME $(cat)"']
        return (await box.exec(command, input=name, cwd=name, env={"NAME": name})).stdout

    names = [f"it's $({number})" for number in range(24)]
    assert await asyncio.gather(*map(show, names)) == [f"{n} {n} {n}\n" for n in names]
    assert (await box.exec(["sh", "-c", "echo $PWD $NAME"])).stdout == "/tmp/work\n"


async def test_input_is_removed_even_if_the_command_does_not_start(box):
    assert "missing" in (await box.exec(["cat"], input="x", cwd="missing")).stderr
    with pytest.raises(PermissionError, match="forbidden"):
        await box.exec(["echo", "FORBIDDEN"], input="x")
    assert (await box.exec(["cat"], input="x")).stdout == "x"
    assert "transfer" not in (await box.exec(["ls", "-a", "/tmp"])).stdout


async def test_a_program_s_path_may_hold_an_equals_sign(box):
    await box.write_file("a=b", "#!/bin/sh\necho ran")
    await box.exec(["chmod", "+x", "a=b"])
    assert (await box.exec(["./a=b"])).stdout == "ran\n"


async def test_running_out_of_memory_is_a_result_that_says_so(box):
    done = await box.exec(["python3", "-c", "b'x' * 2**30"])
    assert done.returncode == 137 and "memory" in done.stderr


async def test_the_tools_that_inspect_installs_in_a_sandbox_work(tmp_path):
    seen = []

    @solver
    def edit():
        async def solve(state, generate):
            path = "/tmp/work/a.txt"
            await text_editor()(command="str_replace", path=path, old_str="40", new_str="42")
            seen.append(await bash_session()(action="type_submit", input=f"cat {path}"))
            return state

        return solve

    task = Task([Sample("", files={"a.txt": "it is 40\n"})], solver=edit(), sandbox="toolcell")
    [log] = await eval_async(task, model="mockllm/model", log_dir=str(tmp_path))
    assert log.status == "success", log.error.traceback
    assert "it is 42" in seen[0]
