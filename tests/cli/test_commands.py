"""What holds for every command."""

import tempfile
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from tests.harness import Site, serving
from toolcell.locations import socket_folder
from toolcell_cli.main import toolcell
from toolcell_cli.output import print_table


def test_a_command_never_runs_under_another_configuration_than_its_own(tmp_path):
    call = ("call", "calculate", '{"expression": "6*7"}')
    with serving(tmp_path / "lax", "[sandbox]\nwarm = 0\n") as lax:
        strict = Site(tmp_path / "strict", '[[rules]]\nname = "no"\neffect = "deny"', home=lax.home)
        for refused in strict.cli(*call), lax.cli("--config", strict.config, *call):
            assert (refused.returncode, refused.stdout) == (1, "")
            assert f"started with {lax.config}, so {strict.config} would not" in refused.stderr
        assert "42" in strict.cli("--config", lax.config, *call).stdout
        strict.configure('[agents.helper]\nmodel = "openai:x"\n')
        assert "42" in strict.cli(*call).stdout


def test_a_token_written_to_a_file_is_private_whatever_the_state_folders_name(tmp_path):
    config = 'roles.sums.tools = ["calculate"]\ncallers.app.role = "sums"\n'
    site = Site(tmp_path, config, home=tmp_path / "a b%41#?,é")
    with (path := tmp_path / "app.token").open("w") as file:
        path.chmod(0o644)
        site.cli("tokens", "create", "app", capture_output=False, stdout=file, check=True)
    assert path.read_text().strip()
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("name", ["%41", "#", "?", ",", "x" * 100])
def test_a_socket_leaves_a_state_folder_whose_path_cannot_be_an_address(name):
    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        assert socket_folder(Path(short, "a b")) == Path(short, "a b", "run")
        moved = socket_folder(Path(short, name))
        moved.rmdir()
    assert moved.parent == Path("/tmp")


def test_help_cuts_no_summary_short():
    names = toolcell.list_commands(click.Context(toolcell))
    groups = [[n] for n in names if isinstance(toolcell.get_command(None, n), click.Group)]
    assert groups
    for words in [[], *groups]:
        text = CliRunner().invoke(toolcell, [*words, "--help"], terminal_width=78).output
        assert "..." not in text.partition("Commands:")[2], words


def test_a_cell_cannot_add_a_row_to_a_table(capsys):
    print_table(["PATH"], [["a\nforged"]])
    assert capsys.readouterr().out.split() == ["PATH", r"a\nforged"]
