"""Runs pip as a script: `guarded_pip.py MARKERS_JSON PIP_ARGUMENTS...`. It differs in two ways.

- pip reads environment markers for the host even under --platform, so from a Mac it would leave
  out what a package needs only on Linux. Here they are read for the image.
- --only-binary does not hold for a dependency that a wheel names by URL: pip would fetch it and run
  its setup.py. Here such a requirement is refused, and pip can start no program in any case.
"""

import json
import runpy
import sys
from typing import Any

from pip._vendor.packaging import markers, requirements

_PROCESS_EVENTS = {"subprocess.Popen", "os.exec", "os.posix_spawn", "os.system", "os.fork"}


def main() -> None:
    environment = {**markers.default_environment(), **json.loads(sys.argv.pop(1))}
    markers.default_environment = environment.copy  # type: ignore[assignment]
    parse = requirements.Requirement.__init__

    def parse_named(self: requirements.Requirement, text: str) -> None:
        parse(self, text)
        if self.url:
            sys.exit(f"A wheel asks for {self.name} by URL. Only names and versions are fetched.")

    requirements.Requirement.__init__ = parse_named  # type: ignore[method-assign, assignment]

    def refuse_processes(event: str, _: Any) -> None:
        if event in _PROCESS_EVENTS:
            raise PermissionError("Toolcell lets pip start no program")

    sys.addaudithook(refuse_processes)
    runpy.run_module("pip", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
