"""Runs a guide's examples, and other programs, in a framework's own environment."""

import json
import re
import subprocess
import uuid
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.orchestrator.scripted import Call


def asked(tool, **arguments):
    return Call(tool, json.dumps(arguments), f"call_{uuid.uuid4().hex}")


@dataclass
class Application:
    """Runs programs in a framework's environment, against the runtime and the scripted model."""

    page: str
    name: str
    python: Path
    folder: Path
    env: dict

    @property
    def examples(self):
        section = self.page.partition(f"\n## {self.name}\n")[2].partition("\n## ")[0]
        return re.findall(r"```python\n(.*?)```", section, re.S)

    def program(self, ending):
        """The page's examples without their first run, and then `ending`."""
        setup = re.sub(r"(?m)^print\(.*", "", "\n".join(self.examples))
        return f"import asyncio\nfrom pathlib import Path\n{setup}\n{ending}"

    @contextmanager
    def running(self, code):
        command = [self.python, "-c", f'MODEL = "scripted"\n{code}']
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=self.env, cwd=self.folder, **pipes) as process:
            try:
                yield process
            finally:
                process.kill()

    def run(self, code):
        with self.running(code) as process:
            return output_of(process)


def output_of(process):
    output, _ = process.communicate(timeout=120)
    assert process.returncode == 0
    return output.strip()


def variables_for(site, model):
    return {
        "TOOLCELL_ADDRESS": site.address,
        "OPENAI_BASE_URL": model.url,
        "OPENAI_API_KEY": "unused",
        "OPENAI_AGENTS_DISABLE_TRACING": "1",  # Or the SDK would send its traces to OpenAI.
    }
