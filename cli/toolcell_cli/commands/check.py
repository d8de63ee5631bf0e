from pathlib import Path
from typing import TYPE_CHECKING

import click

from toolcell import configuration, home
from toolcell_cli import options, output

if TYPE_CHECKING:
    from toolcell_runtime.app.config import Config

_ADVICE = [
    "missing-description",
    "vague-description",
    "look-alike",
    "free-string",
    "catch-all",
    "too-many-tools",
    "provider-limit",
]


@click.command()
@click.argument("folders", nargs=-1, type=click.Path(path_type=Path))
@click.option(
    "--against",
    type=options.EXISTING_PATH,
    help="Report breaking changes from these deployed contracts: a `toolcell export`, a "
    "descriptor set or a folder of tools.",
)
@click.option(
    "--ignore",
    multiple=True,
    type=click.Choice(_ADVICE),
    help="Skip this kind of finding. Can be repeated.",
)
@click.option(
    "--max-tools",
    type=click.IntRange(1),
    help="Report when there are more tools than this. Default: 40.",
)
@output.json_option
def command(
    folders: tuple[Path, ...],
    against: Path | None,
    ignore: tuple[str, ...],
    max_tools: int | None,
    as_json: bool,
) -> None:
    """Check the tool contracts in FOLDERS, or in toolcell.toml's tool_folders.

    It reports contracts that do not load, handlers and imported functions that do not match their
    contracts, descriptions that confuse models, and changes that would break deployed clients. With
    no FOLDERS, it also checks rules and roles against the tools. It runs no tool, needs no Docker,
    and exits with 1 if it finds anything other than advice on an imported tool.
    """
    from toolcell_runtime.app import config as runtime_config
    from toolcell_runtime.contracts import load
    from toolcell_runtime.contracts.lint.breaking import breaking_changes, load_baseline
    from toolcell_runtime.contracts.lint.drift import drift
    from toolcell_runtime.contracts.lint.handlers import handler_problems
    from toolcell_runtime.contracts.lint.quality import MAX_TOOLS, Finding, review
    from toolcell_runtime.contracts.loading import BUILT_IN

    config = None if folders else runtime_config.load(configuration.find())
    named = config.tool_folders if config else folders
    cache = home() / "cache"
    loaded = load([BUILT_IN, *named], cache)
    built_in = [each for each in loaded.contracts if each.folder.is_relative_to(BUILT_IN)]
    own = [each for each in loaded.contracts if each not in built_in]
    if not own and not loaded.problems and not (config and (config.rules or config.roles)):
        raise click.ClickException(
            "There are no tools to check. Name a folder, or make one with `toolcell new`."
        )

    findings = [Finding("broken", "", "", problem) for problem in loaded.problems.values()]
    findings += [
        Finding("handler", place, contract.name, problem)
        for contract in own
        for place, problem in handler_problems(contract)
    ]
    findings += [
        Finding("broken", contract.place, contract.name, problem)
        for contract in own
        for problem in contract.schema_problems()
    ]
    findings += drift(own)
    findings += review(own, built_in, max_tools or MAX_TOOLS)
    if config:
        findings += [Finding("policy", "", "", problem) for problem in _policy_problems(config)]
    # A tool that does not load would seem to have been removed.
    if against and not loaded.problems:
        findings += breaking_changes(own, load_baseline(against, cache))
    findings = [finding for finding in findings if finding.rule not in ignore]

    if as_json:
        output.print_json({"tools": len(own), "findings": [each._asdict() for each in findings]})
    else:
        for rule, *parts in findings:
            click.echo(output.plain(f"{': '.join(filter(None, parts))} [{rule}]"))
        click.echo(f"Tools checked: {len(own)}. Findings: {len(findings)}.")
    imported = {contract.name for contract in own if contract.options.verbatim}
    if len(own) - len(imported) <= (max_tools or MAX_TOOLS):
        imported.add("")  # There are too many tools only with the imported ones.
    if any(each.rule not in _ADVICE or each.tool not in imported for each in findings):
        raise SystemExit(1)


def _policy_problems(config: "Config") -> list[str]:
    from toolcell_runtime.catalog.grants import unreviewed_matches
    from toolcell_runtime.catalog.loading import load_every_contract
    from toolcell_runtime.contracts.loading import BUILT_IN
    from toolcell_runtime.policy.rules.checking import check_rules, unmatched_in_roles

    loaded = load_every_contract(config, home())
    contracts = {each.name: each for each in loaded.contracts}
    rules = check_rules(config, contracts, loaded.problems)
    own = [name for name, each in contracts.items() if not each.folder.is_relative_to(BUILT_IN)]
    return [
        *rules.errors,
        *rules.warnings.values(),
        *unmatched_in_roles(config, contracts),
        *(f"{name}: {notice}" for name, notice in sorted(unreviewed_matches(config, own).items())),
    ]
