"""run_python, with the `tools` module. run_python's modules are sent along."""

import builtins

import tools
from run_python import rehearse, run_python

vars(builtins)["tools"] = tools  # So that a script works without the import, too.


def run_script(code: str) -> dict[str, int]:
    return run_python(code)


vars(run_script)["rehearse"] = rehearse
