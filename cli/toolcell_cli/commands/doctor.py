"""`toolcell doctor`: tests that this host enforces the sandbox's limits."""

import click

from toolcell import configuration, home
from toolcell_cli import output


@click.command()
@output.json_option
def command(as_json: bool) -> None:
    """Test that each sandbox limit is enforced on this host.

    It starts real sandboxes, with the engine and container runtime that toolcell.toml names, and
    tries to exceed each limit. Exits with 1 if any check fails.
    """
    import asyncio
    from dataclasses import asdict

    from toolcell_runtime.app import config as runtime_config
    from toolcell_runtime.app.doctor import examine_host

    config = runtime_config.load(configuration.find())
    with output.progress("Checking") as update:
        findings = asyncio.run(examine_host(config.sandbox, config.images, home(), update))
    if as_json:
        output.print_json([asdict(finding) for finding in findings])
    else:
        output.print_table(
            ["CHECK", "ATTEMPT", "SEEN", "VERDICT"],
            (
                (f.check, f.attempt, f.seen, "holds" if f.holds else f"FAILS (wanted {f.expected})")
                for f in findings
            ),
        )
    if not all(finding.holds for finding in findings):
        raise SystemExit(1)
