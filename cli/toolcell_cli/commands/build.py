"""`toolcell build`: builds and publishes the tools' images."""

from pathlib import Path

import click

from toolcell import configuration, home
from toolcell_cli import options, output


@click.command()
@click.argument("tools", nargs=-1)
@click.option("--refresh", is_flag=True, help="Rebuild every image with the newest packages.")
@click.option(
    "--push",
    metavar="REPOSITORY",
    help="Push the images to this repository, and write the lock file that [images] names.",
)
@click.option(
    "--save",
    type=options.FILE,
    help="Save the images to this archive, and write the lock file that [images] names.",
)
@output.json_option
def command(
    tools: tuple[str, ...], refresh: bool, push: str | None, save: Path | None, as_json: bool
) -> None:
    """Build the container images of all served tools, or only of TOOLS.

    Images that are up to date are skipped. A running runtime starts to use the new ones by itself.
    """
    from toolcell_runtime import images
    from toolcell_runtime.app import config as runtime_config
    from toolcell_runtime.catalog import loading as catalog
    from toolcell_runtime.catalog.archive import Archive
    from toolcell_runtime.catalog.selection import accepted_images
    from toolcell_runtime.core.errors import SetupError

    if sum(map(bool, (tools, push, save))) > 1:
        raise click.UsageError("Give one of TOOLS, --push and --save: a lock lists every tool.")
    config = runtime_config.load(configuration.find())
    loaded = catalog.load_contracts(config, home())
    problems = dict(loaded.problems)
    contracts = loaded.contracts
    if tools:
        contracts = [contract for contract in contracts if contract.name in tools]
        if unknown := set(tools) - {contract.name for contract in contracts}:
            problems |= dict.fromkeys(unknown, "No tool of this name would be served.")
        else:
            problems = {}
    networked, withheld = set[str](), set[str]()
    for contract in contracts:
        if (grant := config.grants.get(contract.name)) and grant.build_network:
            # A routine build must not hand the network to a Dockerfile that nobody has read.
            pin = grant.pin
            reviewed = pin is False or (pin and Archive(home()).has_pinned_files(contract, pin))
            (networked if reviewed or tools else withheld).add(contract.name)
    with output.progress("Building") as update:
        programs = images.build(
            contracts, config.images, home(), update, networked=networked, refresh=refresh
        )

    built = {}
    for name, program in programs.items():
        if isinstance(program, SetupError):
            problems[name] = str(program)
            if name in withheld:
                problems[name] += (
                    "\nThis version is not accepted, so `build_network` did not apply. Read its "
                    f"Dockerfile, then run `toolcell build {name}`."
                )
        else:
            built[name] = program.image
    if (push or save) and not problems:
        with output.progress("Publishing") as update:
            accepted = accepted_images(contracts, config.grants, config.tool_folders, home())
            images.publish(
                contracts, config.images, update, repository=push, archive=save, accepted=accepted
            )
    if as_json:
        output.print_json({"images": built, "problems": problems})
    else:
        output.print_table(["TOOL", "IMAGE"], built.items())
        for name, problem in problems.items():
            click.echo(output.plain(f"{name}: {problem}"), err=True)
    if problems:
        raise SystemExit(1)
