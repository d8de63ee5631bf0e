"""The examples in the guide to workspaces run."""

import subprocess
import sys

from tests.e2e.test_docs import BLOCK, ROOT
from tests.harness import TOOLCELL, serving


def test_the_guide_to_workspaces_runs(tmp_path):
    blocks = BLOCK.findall((ROOT / "docs/guides/workspaces.md").read_text())
    program = "\n".join(text for language, _, text in blocks if language == "python")
    [commands] = [text for language, _, text in blocks if language == "sh"]
    (tmp_path / "project").mkdir()
    (tmp_path / "project/build.sh").write_text("#!/bin/sh\nmkdir dist; echo built > dist/app")
    (tmp_path / "project/build.sh").chmod(0o755)
    with serving(tmp_path, "[sandbox]\nwarm = 2\n") as site:
        subprocess.check_call([sys.executable, "-c", program], env=site.env)
        script = f'toolcell() {{ {TOOLCELL} "$@"; }}\n{commands}'
        subprocess.check_call(["bash", "-ec", script], env=site.env, cwd=tmp_path)
    assert (tmp_path / "out/dist/app").read_text() == "built\n"
