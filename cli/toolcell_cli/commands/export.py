"""`toolcell export`: writes the .proto files from which clients are generated."""

from pathlib import Path

import click

from toolcell_cli import options, output


@click.command()
@click.argument("tools", nargs=-1)
@click.option(
    "--out",
    type=options.FOLDER,
    default="api",
    show_default=True,
    help="The folder to write to. Files of an earlier export are replaced.",
)
@output.json_option
def command(tools: tuple[str, ...], out: Path, as_json: bool) -> None:
    """Export the .proto files of all served tools, or only of TOOLS, to generate clients.

    The export includes their imports and Toolcell's own API, both as source files and compiled into
    descriptors.binpb.
    """
    from toolcell.v1.runtime_pb2 import ExportContractRequest
    from toolcell.v1.runtime_pb2_grpc import ToolRuntimeStub
    from toolcell_cli.connection import connect
    from toolcell_runtime.contracts.protos.export import gather

    with connect() as client:
        runtime = client.service(ToolRuntimeStub)
        names = tools or [tool.name for tool in client.list_tools()]
        files = gather(runtime.ExportContract(ExportContractRequest(tool=name)) for name in names)

    is_earlier_export = (out / "descriptors.binpb").exists()
    if not is_earlier_export and (taken := next((n for n in files if (out / n).exists()), None)):
        message = f"{out / taken} exists and is not from an export. Choose another --out."
        raise output.CommandError(message)
    try:
        for name, data in files.items():
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            (out / name).write_bytes(data)
    except OSError as error:
        raise output.CommandError(f"Cannot write the export: {error}") from None
    paths = sorted(str(out / name) for name in files)
    if as_json:
        output.print_json({"files": paths})
    else:
        click.echo(output.plain("\n".join(paths)))
