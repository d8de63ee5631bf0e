"""The README's first tool reaches a model in two commands, and the guide's example works."""

import re
import shlex

from tests.e2e.test_docs import BLOCK, ROOT
from tests.harness import Site
from tests.orchestrator.scripted import ScriptedModel, call


def example(page, folder):
    """Writes the page's first Python file. Returns the blocks that follow it."""
    blocks = BLOCK.findall((ROOT / page).read_text())
    at = next(n for n, (language, title, _) in enumerate(blocks) if language == "python" and title)
    (folder / blocks[at][1]).write_text(blocks[at][2])
    return [text for _, _, text in blocks[at + 1 :]]


def run(site, commands, **options):
    for line in commands.splitlines():
        done = site.cli(*shlex.split(line, comments=True)[1:], **options)
        assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_model_calls_the_readmes_function(tmp_path):
    site, commands = Site(tmp_path, config=None), example("README.md", tmp_path)[0]
    assert len(commands.splitlines()) == 2
    with ScriptedModel() as model:
        model.play([[call("days_between", start="2030-03-01", end="2030-12-25")], "Done."])
        commands = re.sub(r"--model \S+", f"--model openai-chat:m --base-url {model.url}", commands)
        assert "Done." in run(site, commands)
        assert model.requests[-1].results == ['{"result":299}']


def test_the_guides_example_works(tmp_path):
    commands, printed, *_ = example("docs/guides/functions.md", tmp_path)
    assert printed in run(Site(tmp_path, config=None), commands)
