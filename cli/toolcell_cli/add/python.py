"""`toolcell add python`: makes tools from the functions in a Python file."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from toolcell_cli import options, output
from toolcell_cli.add.flow import add_options, staged

if TYPE_CHECKING:
    from toolcell_runtime.contracts.importing import ImportedTool

_DISCOVERY_HANDLER = "toolcell_guest.functions.discovery:describe"


@click.command()
@click.argument("file", type=options.EXISTING_FILE)
@click.option("--only", metavar="A,B", multiple=True, help="Import only these functions.")
@click.option(
    "--requirements",
    type=options.EXISTING_FILE,
    help="The packages that the file needs. Default: the script's inline metadata, else the "
    "requirements.txt or pyproject.toml beside it.",
)
@add_options
def command(
    file: Path, only: tuple[str, ...], requirements: Path | None, parent: Path | None, yes: bool
) -> None:
    """Make a tool of each public function in FILE.

    If some functions are decorated as tools for FastMCP, LangChain or openai-agents, only those
    are imported. The file is copied with the modules and data files that it uses, and runs only in
    a sandbox.
    """
    from toolcell.v1 import tool_pb2
    from toolcell_cli.add.python_sources import find_requirements, find_sources
    from toolcell_runtime.contracts.importing.naming import snake_case

    if file.suffix.lower() != ".py":
        raise click.BadParameter("give a Python file, whose name ends in .py.", param_hint="FILE")
    stem = file.resolve().parent.name if file.stem == "__init__" else file.stem
    with staged(snake_case(stem, "functions")[:64], parent, kind="python") as stage:
        sources = find_sources(file)
        text, listed_in = find_requirements(file, requirements)
        stage.write({name: path.read_bytes() for name, path in sources.files.items()})
        stage.write({"requirements.txt": text})
        for path in filter(None, [*sources.files.values(), listed_in]):
            stage.note_source(path)
        click.echo(output.plain(f"Using {', '.join(sources.files)}."))
        for name in sources.withheld:
            click.echo(
                output.plain(
                    f"{name} is not copied, since it may hold a credential. Grant that as a "
                    "secret. If it holds none, give the file another name."
                ),
                err=True,
            )
        names = [name for each in only for name in re.findall(r"[^\s,]+", each)]
        found = stage.discover(
            tool_pb2.ToolOptions(handler=_DISCOVERY_HANDLER),
            {"module": sources.module, "only": names},
        )
        if "missing" in found:
            where = listed_in or "a requirements.txt beside it"
            raise output.CommandError(
                f"{file} imports {found['missing']}, which is not installed in its sandbox. List "
                f"the package that provides it in {where}."
            )
        tools, skipped = _read_answer(found, sources.module, stage.folder)
        if not tools and not skipped:
            raise output.CommandError(f"{file} has no public functions. Name others with --only.")
        if names and skipped:
            raise output.CommandError("\n".join(f"{name}: {why}." for name, why in skipped.items()))
        stage.install(tools, yes=yes, skipped=skipped)


def _read_answer(
    found: dict[str, Any], module: str, folder: Path
) -> tuple[list["ImportedTool"], dict[str, str]]:
    """The author's code ran in the process that answered, so the answer is checked."""
    from pydantic import BaseModel, ValidationError

    from toolcell.v1 import tool_pb2
    from toolcell_runtime.contracts.importing import ImportedTool
    from toolcell_runtime.contracts.lint.drift import Signatures

    class Function(BaseModel):
        name: str
        attribute: str
        description: str
        arguments: dict[str, Any]
        result: dict[str, Any]
        read_only: bool
        requires_approval: bool

    class Answer(BaseModel):
        tools: list[Function]
        document: dict[str, Any]
        skipped: dict[str, str]

    try:
        answer = Answer.model_validate(found)
    except ValidationError:
        raise output.CommandError("The sandbox did not describe the file's functions.") from None
    signatures, tools = Signatures(folder), []
    for each in answer.tools:
        handler = f"{module}:{each.attribute}"
        how = tool_pb2.ToolOptions(
            handler=handler,
            signature=signatures.digest(handler),
            category=module,
            read_only=each.read_only,
            requires_approval=each.requires_approval,
        )
        # A decorator may give a name such as "Get Weather", which no model API accepts.
        name = re.sub(r"[ .]", "_", each.name)
        tools.append(
            ImportedTool(name, each.description, each.arguments, each.result, how, answer.document)
        )
    return tools, answer.skipped
