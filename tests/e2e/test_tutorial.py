"""Follows docs/guides/tools.md, and the ways in which `toolcell new` meets an existing project."""

import os
import re
import subprocess
import tomllib
from pathlib import Path

import pytest

from tests.harness import TOOLCELL, Site, serving

DOCS = Path(__file__).parents[2] / "docs"
BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', re.DOTALL | re.MULTILINE)


def test_the_tutorial_leads_from_new_to_a_typed_call(tmp_path):
    tutorial = (DOCS / "guides/tools.md").read_text().split("\n## ")[1]
    path = f"{Path(TOOLCELL).parent}:{os.environ['PATH']}"
    printed = ""
    with serving(tmp_path, "[sandbox]\nwarm = 2\n", {"PATH": path}) as runtime:
        for language, title, text in BLOCK.findall(tutorial):
            if title:
                (tmp_path / title).write_text(text)
            elif language == "text":
                assert text.strip() in printed
            else:
                shell = ["sh", "-ec", f"exec 2>&1\n{text}"]
                run = subprocess.run(shell, cwd=tmp_path, env=runtime.env, stdout=subprocess.PIPE)
                printed = run.stdout.decode()
                assert run.returncode == 0, printed
    assert printed.startswith("distance: 54")


def test_a_new_tool_passes_check_where_there_was_no_configuration(tmp_path):
    site = Site(tmp_path, config=None)
    assert site.cli("new", "Word-count").returncode == 0
    assert tomllib.loads(site.config.read_text()) == {"tool_folders": ["tools/Word-count"]}
    assert site.cli("check").stdout == "Tools checked: 1. Findings: 0.\n"


def test_new_keeps_what_the_configuration_holds(tmp_path):
    site = Site(tmp_path, "\ufeff# Mine.\r\n[sandbox]\r\nwarm = 2 # Few.\r\n")
    site.config.chmod(0o640)
    assert site.cli("new", "first").returncode == 0
    text = site.config.read_text()
    assert tomllib.loads(text) == {"tool_folders": ["tools/first"], "sandbox": {"warm": 2}}
    assert "# Mine." in text and "# Few." in text
    assert site.config.stat().st_mode & 0o777 == 0o640


def test_new_adds_nothing_when_the_parent_is_listed(tmp_path):
    site = Site(tmp_path, 'tool_folders = ["tools"]')
    assert site.cli("new", "first").returncode == 0
    assert site.config.read_text() == 'tool_folders = ["tools"]'


@pytest.mark.parametrize("name", ["../up", "calculate", "mine", "toolcell"])
def test_new_refuses_a_name_that_cannot_work_and_changes_nothing(tmp_path, name):
    site = Site(tmp_path, config=None)
    (tmp_path / "tools" / "mine").mkdir(parents=True)
    refused = site.cli("new", name)
    assert refused.returncode != 0
    assert "name" in refused.stderr.lower()
    assert [path.name for path in (tmp_path / "tools").rglob("*")] == ["mine"]
    assert not site.config.exists()
