"""The manual's examples run, its settings load, and its links lead somewhere."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

from tests.harness import serving
from toolcell_runtime.app.config import Config

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/*/*.md")])
BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', re.DOTALL | re.MULTILINE)


def test_the_examples_in_the_readme_and_the_client_guide_run(tmp_path):
    blocks = BLOCK.findall(
        (ROOT / "README.md").read_text() + (ROOT / "docs/guides/call-tools.md").read_text()
    )
    for _, title, text in blocks:
        if title:
            (tmp_path / title).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / title).write_text(text)
    programs = [text for language, title, text in blocks if language == "python" and not title]
    assert len(programs) >= 4
    with serving(tmp_path, 'tool_folders = ["tools"]\n[sandbox]\nwarm = 2\n') as site:
        subprocess.check_call([sys.executable, "-c", "\n".join(programs)], env=site.env)


def test_the_settings_in_the_manual_use_only_real_keys():
    tables = [
        tomllib.loads(text)
        for page in PAGES
        for language, _, text in BLOCK.findall(page.read_text())
        if language == "toml"
    ]
    assert len(tables) > 10
    for table in tables:
        table.pop("agents", None)
        try:
            Config.model_validate(table)
        except ValueError as invalid:
            # An excerpt may refer to what another defines, but may not misspell.
            assert not [error for error in invalid.errors() if error["type"] != "value_error"]


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for target in re.findall(r"\]\((?!\w+:)([^)]+)\)", BLOCK.sub("", page.read_text())):
            path, _, anchor = target.partition("#")
            file = page.parent / path if path else page
            if not file.exists() or (
                anchor and file.suffix == ".md" and anchor not in _anchors(file)
            ):
                broken.append(f"{page.name}: {target}")
    assert broken == []


def _anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
