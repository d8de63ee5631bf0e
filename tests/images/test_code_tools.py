"""What `[images]` adds to the code tools."""

import pytest
from pydantic import ValidationError

from tests.harness import Site, serving
from tests.images.wheelhouse import only_from, wheel
from toolcell.v1 import tool_pb2
from toolcell_runtime.images.code_tools import full_description, recipe_for
from toolcell_runtime.images.config import DATA_TOOL, SOURCES, ImagesConfig
from toolcell_runtime.images.recipe import BASE

PYTHON, SHELL = SOURCES / "tools/run_python", SOURCES / "tools/run_shell"


def recipe(folder, **settings):
    return recipe_for(folder, tool_pb2.ToolOptions(handler="a:b"), ImagesConfig(**settings))


def test_only_the_code_tools_get_the_additions_and_all_get_the_same():
    more = {"coding": True, "pip": ["sympy"], "apt": ["graphviz"]}
    assert recipe(PYTHON, data=True) == recipe(SOURCES / "tools/calculate", **more) == BASE
    python, data = recipe(PYTHON, **more), recipe(DATA_TOOL, **more)
    assert python == recipe(SHELL, **more)
    assert {"git", "graphviz"} < set(python.apt) < set(data.apt)
    assert {"sympy"} < set(python.requirements) < set(data.requirements)
    names = [line.partition("==")[0] for line in data.requirements]
    assert len(names) == len(set(names))


def test_an_operators_version_replaces_a_pinned_one():
    lines = recipe(DATA_TOOL, pip=["Pandas<3"]).requirements
    assert [line for line in lines if line.startswith("pandas")] == ["pandas<3"]


@pytest.mark.parametrize(
    "settings",
    [{"pip": ["--pre"]}, {"pip": ["a @ file:///b"]}, {"pip": ["a b"]}, {"apt": ["git; true"]}],
)
def test_only_names_and_versions_are_taken(settings):
    with pytest.raises(ValidationError, match="item:1"):
        ImagesConfig(**settings)


def test_the_data_tool_names_only_libraries_that_it_has():
    listed = full_description("", DATA_TOOL, ImagesConfig()).split(" and ")[1].split(". ")[0]
    pinned = {line.partition("==")[0] for line in recipe(DATA_TOOL).requirements}
    assert {"pandas", "scipy"} < set(listed.split(", ")) < pinned


@pytest.mark.integration
def test_an_added_package_is_described_and_can_be_used_from_python_and_the_shell(tmp_path):
    wheel(tmp_path, "added", code="N = 7")
    site = Site(tmp_path, '[sandbox]\nwarm = 0\n[images]\npip = ["added"]', only_from(tmp_path))
    assert site.cli("build").returncode == 0
    with serving(tmp_path, None) as rt:
        client = rt.client()
        described = {tool.name for tool in client.list_tools() if "and added." in tool.description}
        assert described == {"run_python", "run_script", "run_shell"}
        shared = {"workspace": client.open_workspace()}
        assert (
            client.call("run_python", {"code": "import added; added.N"}, **shared).stdout == b"7\n"
        )
        assert (
            client.call("run_shell", {"command": "python3 -c 'import added'"}, **shared).exit_code
            == 0
        )
