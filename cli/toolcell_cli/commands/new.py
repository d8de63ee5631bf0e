"""`toolcell new`: creates an example tool."""

import re
import shutil
from importlib import resources
from pathlib import Path
from string import Template

import click

from toolcell import configuration, home
from toolcell_cli import options, output


@click.command()
@click.argument("name")
@options.parent_option
def command(name: str, parent: Path | None) -> None:
    """Create a working example tool called NAME, and add it to toolcell.toml."""
    from toolcell_cli import config_editing
    from toolcell_runtime.app import config as runtime_config
    from toolcell_runtime.contracts import load
    from toolcell_runtime.contracts.loading import BUILT_IN

    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,63}", name):
        raise click.BadParameter(
            "use a letter and then up to 63 letters, digits, _ or -, such as word_count.",
            param_hint="NAME",
        )
    folder = (parent or Path("tools")) / name
    if folder.exists():
        raise output.CommandError(f"{folder} exists. Choose another name.")
    config = configuration.find() or Path(configuration.FILE_NAME).absolute()
    listed = list(runtime_config.load(config).tool_folders) if config.exists() else []
    cache = home() / "cache"
    for contract in load([BUILT_IN, *listed], cache).contracts:
        if contract.name == name:
            message = f"There is a tool named {name} at {contract.place}. Choose another name."
            raise output.CommandError(message)

    try:
        _write_tool(folder, name)
        if problem := load([BUILT_IN, *listed, folder], cache).problems.get(str(folder)):
            shutil.rmtree(folder)
            raise output.CommandError(f"Choose another name. {problem}")
        if changes := config_editing.listing(folder, config, listed):
            if not config.exists():
                configuration.trust(config, home())
            config_editing.write(config, config_editing.edited(config, changes))
    except OSError as error:
        raise output.CommandError(f"Cannot write the tool: {error}") from None
    click.echo(output.plain(f"Wrote {folder}, which {config} now serves. Try it:\n"))
    click.echo(f"""  toolcell call {name} '{{"text": "to be or not to be"}}'""")


def _write_tool(folder: Path, name: str) -> None:
    words = re.findall(r"[A-Za-z0-9]+", name)
    snake = "_".join(words).lower()
    values = {
        "name": name,
        "Name": "".join(word[0].upper() + word[1:] for word in words),
        "package": f"mytools.{snake}.v1",
    }
    files = {
        "tool.proto": f"{snake}.proto",
        "handler.py": "handler.py",
        "test.py": f"test_{snake}.py",
    }
    folder.mkdir(parents=True)
    for template, file in files.items():
        text = (resources.files("toolcell_cli") / "templates" / f"{template}.template").read_text()
        (folder / file).write_text(Template(text).substitute(values))
