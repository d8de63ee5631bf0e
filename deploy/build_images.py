"""Builds toolcell-runtime and toolcell-orchestrator from this checkout, at the locked versions.

They are based on the sandboxes' root image and get their wheels from the host, so they can be built
without a container registry.
"""

import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import click

from toolcell import configuration
from toolcell_cli import output
from toolcell_runtime.app import config as runtime_config
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.images.builder import open_builder
from toolcell_runtime.images.folder import File, fingerprint
from toolcell_runtime.images.layers import source_image
from toolcell_runtime.images.recipe import Recipe

ROOT = Path(__file__).resolve().parent.parent


def own_wheel() -> dict[str, File]:
    with tempfile.TemporaryDirectory() as folder:
        command = ["pip", "wheel", "--quiet", "--no-deps", f"--wheel-dir={folder}", str(ROOT)]
        subprocess.run([sys.executable, "-m", *command], check=True)
        return {f"wheels/{path.name}": File(path.read_bytes()) for path in Path(folder).iterdir()}


def dependencies() -> Recipe:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [name for names in project["optional-dependencies"].values() for name in names]
    lock = ROOT / "requirements.lock"
    # With the lock's hash in it, the recipe changes when the lock does.
    constraints = f"--constraint {lock.as_uri()} # {fingerprint(lock.read_bytes())}"
    return Recipe(requirements=(constraints, *project["dependencies"], *extras))


@click.command(help=__doc__)
@click.option("--tag", default="latest", show_default=True)
def main(tag: str) -> None:
    try:
        config = runtime_config.load(configuration.find()).images
        with output.progress("Building") as update, open_builder(config, update) as builder:
            parent = source_image(builder, dependencies(), network=False)
            context = own_wheel()
            text = (ROOT / "deploy/Dockerfile").read_text().format(parent=parent.id)
            for target in ("runtime", "orchestrator"):
                builder.build(f"toolcell-{target}:{tag}", text, context, target=target)
                click.echo(f"toolcell-{target}:{tag}")
    except SetupError as error:
        raise click.ClickException(output.plain(str(error))) from error


if __name__ == "__main__":
    main()
