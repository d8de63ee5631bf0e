"""What LangChain's suite leaves out."""

import pytest

import toolcell
from toolcell.integrations.deepagents import ToolcellSandbox


@pytest.fixture
def box():
    with toolcell.Client() as client, client.workspace("run_shell") as workspace:
        yield ToolcellSandbox(client, workspace.id)


def test_the_model_is_told_of_timeouts_refusals_and_bad_syntax(box):
    late = box.execute("echo so far; sleep 99", timeout=1)
    assert late.exit_code == 124 and late.output.startswith("so far\n")
    refused = box.execute("echo FORBIDDEN")
    assert refused.exit_code == 126 and "forbidden" in refused.output
    assert "syntax error" in box.execute("echo )").output


def test_output_keeps_its_order_and_says_if_it_was_cut(box):
    assert box.execute("echo 1; echo 2 >&2; echo 3").output == "1\n2\n3\n"
    long = box.execute("seq 1000000")
    assert long.truncated and long.output.endswith("\n1000000\n")


def test_a_command_s_folder_and_variables_end_with_it(box):
    assert box.execute("cd /usr; export A=1; echo $PWD $A").output == "/usr 1\n"
    assert box.execute("echo $PWD $A").output == "/tmp/work\n"


def test_a_bad_path_fails_only_its_own_file(box):
    paths = ["/tmp/a", "/etc/b", "/tmp/c\nd", "/tmp/work", "/", "/tmp/e"]
    uploads = box.upload_files([(path, b"x") for path in paths])
    assert [bool(each.error) for each in uploads] == [False, True, True, True, True, False]
    assert [each.content for each in box.download_files(paths)] == [b"x", *[None] * 4, b"x"]
