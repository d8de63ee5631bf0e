from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolcell.v1 import tool_pb2
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.images.packages import parse_apt, parse_npm
from toolcell_runtime.images.recipe import read_recipe

PATH = Path("packages.txt")


def test_lists_are_read_as_people_save_them(tmp_path):
    (tmp_path / "APT-packages.txt").write_bytes(b"\xef\xbb\xbfgit # why\r\n\r\ng++=4:12.2.0-3\r\n")
    (tmp_path / "npm-packages.txt").write_text("@scope/name@^1.2\nplain\nplain\n")
    recipe = read_recipe(tmp_path, tool_pb2.ToolOptions(handler="a:b"))
    assert recipe.apt == ("g++=4:12.2.0-3", "git")
    assert recipe.npm == ("@scope/name@^1.2", "plain")


@pytest.mark.parametrize("line", ["-o=x", "git; id", "./a.deb", "curl-", "a b", "$HOME"])
def test_only_names_of_debian_packages_are_accepted(line):
    with pytest.raises(SetupError, match=r"packages\.txt:2"):
        parse_apt(f"git\n{line}", PATH)


@pytest.mark.parametrize(
    "line", ["--global", "user/repo", "a@git+https://x/y", "a@npm:b", "a@file:..", ".", "a.tgz"]
)
def test_only_names_of_npm_packages_are_accepted(line):
    with pytest.raises(SetupError, match=r"packages\.txt:2"):
        parse_npm(f"plain\n{line}", PATH)


@pytest.mark.parametrize("parse", [parse_apt, parse_npm])
@given(text=st.text("ab1@/:.-= #\n$", max_size=12))
def test_nothing_that_is_accepted_reads_as_an_option_or_a_path(parse, text):
    try:
        names = parse(text, PATH)
    except SetupError:
        return
    assert not any(name.startswith(("-", ".", "/")) or "://" in name for name in names)
    assert parse("\n".join(names), PATH) == names
