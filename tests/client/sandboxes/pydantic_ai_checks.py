"""What Pydantic AI's suite leaves out."""

import pytest
from pydantic_ai.workspaces import Workspace, WorkspaceOutputLimitError

import toolcell
from toolcell.integrations.pydantic_ai_workspace import ToolcellBackend


@pytest.fixture
def box():
    with toolcell.Client() as client:
        yield Workspace(backend := ToolcellBackend(client))
        client.close_workspace(backend.ref.id)


async def test_output_is_whole_or_an_error(box):
    assert len((await box.run(["head", "-c", "4194304", "/dev/zero"])).stdout) == 4194304
    with pytest.raises(WorkspaceOutputLimitError):
        await box.run(["head", "-c", "4194305", "/dev/zero"])


async def test_a_refusal_is_not_taken_for_a_missing_file(box):
    assert not await box.exists("allowed")
    with pytest.raises(PermissionError, match="forbidden"):
        await box.exists("FORBIDDEN")


async def test_copies_keep_modes_and_links(box):
    await box.run("mkdir a; touch a/f; chmod 750 a/f; ln -s f a/l", shell=True)
    await box.copy("a", "b")
    await box.move("b", "c/d")
    assert (await box.run("stat -c %a c/d/f; readlink c/d/l", shell=True)).stdout == "750\nf\n"
