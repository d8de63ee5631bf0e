"""`toolcell audit verify`. It reads files or the database itself, and trusts no runtime."""

import dataclasses
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from toolcell import home
from toolcell_cli import options
from toolcell_cli.audit.archive import archive_option
from toolcell_cli.audit.filters import filter_options, parse_time
from toolcell_cli.audit.maintenance import configured_store, keys_folder
from toolcell_cli.connection import runtime_is_local
from toolcell_cli.figures import counted
from toolcell_cli.output import json_option, plain, print_json, progress, utc_time

if TYPE_CHECKING:
    from toolcell.v1.audit_pb2 import RecordFilter
    from toolcell_runtime.store.verification.report import VerificationReport

_SHOWN = 20

_Verified = tuple["VerificationReport", Callable[[Path], "VerificationReport"]]
"""A report, and a way to verify an archive with the same keys and checkpoints."""


@click.command()
@click.argument("source", required=False, type=options.EXISTING_PATH)
@click.option(
    "--public-key",
    type=options.EXISTING_FILE,
    help="A file of public keys to trust. Default: the store's own.",
)
@click.option(
    "--checkpoints",
    type=options.EXISTING_FILE,
    multiple=True,
    help="A file of checkpoints kept outside the store. Can be repeated. Default: "
    "store.checkpoint_file.",
)
@click.option(
    "--as-of",
    callback=parse_time,
    metavar="TIME",
    help="When the export or backup was begun. Later checkpoints are left out.",
)
@archive_option("that must join up with SOURCE")
@click.option(
    "--first-archive",
    type=click.IntRange(1),
    default=1,
    metavar="NUMBER",
    help="With --archive, the oldest archive that must be there. Default: 1.",
)
@click.option("--filtered", is_flag=True, help="Accept an export that was made with a filter.")
@click.option(
    "--require-covered", is_flag=True, help="Fail unless --checkpoints cover every entry."
)
@filter_options
@json_option
def verify(
    source: Path | None,
    public_key: Path | None,
    checkpoints: tuple[Path, ...],
    as_of: int | None,
    archives: tuple[Path, ...],
    first_archive: int,
    filtered: bool,
    require_covered: bool,
    wanted: "RecordFilter",
    as_json: bool,
) -> None:
    """Check that nothing in the ledger was changed, dropped or reordered.

    SOURCE is an export, an archive, a backup folder or a SQLite file; the default is the store.
    Chains are always checked whole: filters only limit which calls have their bodies and
    checkpoint coverage checked. Exits with 1 if it finds a problem.
    """
    from toolcell_runtime.store.archives.reading import files_in
    from toolcell_runtime.store.verification.archives import join

    files = files_in(archives)  # First, since a runtime may add one while the store is read.
    seconds = as_of and max(as_of // 10**9, 1)
    with progress("Verifying"):
        if source and not source.is_dir() and not _is_sqlite(source):
            report, verify_file = _verify_export(source, public_key, checkpoints, wanted, seconds)
            if report.withheld and not filtered:
                report.add(
                    f"{report.withheld:,} entries are withheld. If you asked for a filtered "
                    "export, add --filtered"
                )
        else:
            report, verify_file = _verify_store(source, public_key, checkpoints, wanted, seconds)
        if files:
            join(report, [(path, verify_file(path)) for path in files], first_archive, seconds)
    if checkpoints and not report.outside_checkpoints and not report.problems:
        report.add("the files of --checkpoints hold none, or none from before --as-of")
    if require_covered:
        for gap in report.uncovered:
            report.add("no outside checkpoint covers it", gap.chain, gap.first)
    if as_json:
        print_json({"ok": not report.problems, **dataclasses.asdict(report)})
    else:
        _print(report)
        if not public_key:
            ids = ", ".join(report.keys)
            click.echo(f"It trusted the store's own keys ({ids}). --public-key takes your copy.")
    if report.problems:
        raise click.exceptions.Exit(1)


def _is_sqlite(path: Path) -> bool:
    if not path.is_file():
        return False  # Reading a pipe would use up its start.
    with path.open("rb") as file:
        return file.read(16) == b"SQLite format 3\0"


def _verify_export(
    source: Path,
    public_key: Path | None,
    outside: tuple[Path, ...],
    wanted: "RecordFilter",
    as_of: int | None,
) -> _Verified:
    from toolcell_runtime.store import keys
    from toolcell_runtime.store.verification import sources

    if wanted.ListFields():
        raise click.UsageError("An export is verified whole. Give the filter to `audit export`.")
    if not public_key and not configured_store().keys_folder(home()).exists():
        raise click.UsageError("Give --public-key: the output of `toolcell audit public-key`.")
    trusted = keys.read_public_keys(public_key or keys_folder() / keys.PUBLIC_KEYS)
    verify_file = partial(sources.verify_export, keys=trusted, outside=outside, as_of=as_of)
    return verify_file(source), partial(verify_file, joined_to_report=True)


def _verify_store(
    source: Path | None,
    public_key: Path | None,
    outside: tuple[Path, ...],
    wanted: "RecordFilter",
    as_of: int | None,
) -> _Verified:
    from toolcell_runtime.app import binding
    from toolcell_runtime.store import StoreConfig, keys
    from toolcell_runtime.store.config import DATABASE_FILE
    from toolcell_runtime.store.drivers import Sqlite
    from toolcell_runtime.store.verification import sources

    if source:
        path = source / DATABASE_FILE if source.is_dir() else source
        config = StoreConfig(url=f"sqlite:///{path}")
    elif not runtime_is_local() and not configured_store().model_fields_set:
        raise click.UsageError(
            "TOOLCELL_ADDRESS names a runtime whose store may not be this machine's. Run `toolcell "
            "audit export -o FILE` and verify FILE, or name a state folder."
        )
    else:
        config = configured_store()
        outside = outside or ((config.checkpoint_file,) if config.checkpoint_file else ())
    driver, bucket = config.driver(home()), config.s3
    if isinstance(driver, Sqlite) and not driver.path.exists():
        raise click.ClickException(f"There is no store at {driver.path}.")
    if public_key and not config.keys and not isinstance(driver, Sqlite):
        trusted, body_keys = keys.read_public_keys(public_key), None
    else:
        folder = config.keys_folder(home())
        trusted = keys.read_public_keys(public_key or folder / keys.PUBLIC_KEYS)
        # A backup usually has no body key, so use that of the store it was copied from.
        if source and not (folder / keys.BODY_KEYS).exists():
            config = binding.original_of(driver, home()) or config
            folder = config.keys_folder(home())
        readable = os.access(folder / keys.BODY_KEYS, os.R_OK)
        body_keys = keys.BodyKeys(folder, config.retired_body_keys) if readable else None
    report = sources.verify_store(
        driver, trusted, outside, body_keys, wanted, as_of, home(), bucket
    )
    return report, partial(
        sources.verify_export, keys=trusted, outside=outside, as_of=as_of, joined_to_report=True
    )


def _print(report: "VerificationReport") -> None:
    for problem in report.problems[:_SHOWN]:
        click.echo(f"FAILED  {plain(str(problem))}.")
    if len(report.problems) > _SHOWN:
        click.echo("There are more problems. --json lists them.")
    partly = report.unchecked_bodies or report.undeleted_rows
    verdict = "Checked" if report.problems else "Partly checked:" if partly else "Intact:"
    chains = counted(report.chains, "chain")
    click.echo(
        f"{verdict} {report.entries:,} entries in {chains} of the store {plain(report.store)}."
    )
    counts = {
        "under a signed checkpoint": report.signed,
        "not signed, so checked only by their hashes": report.entries - report.signed or None,
        "under an outside checkpoint": report.covered,
        "left out by a filter": report.withheld or None,
        "bodies checked": report.bodies,
        "files checked": report.files or None,
        "redacted bodies checked by the export's signature": report.redacted_bodies or None,
        "encrypted bodies checked by an archive's signature": report.sealed_bodies or None,
        "earlier archives that join up with it, counted above": report.archives or None,
        "rows NOT checked: archived, and still to be deleted": report.undeleted_rows or None,
        "bodies not in the export": report.omitted_bodies or None,
        "bodies NOT checked: unsigned, or with no body key": report.unchecked_bodies or None,
        "bodies erased": report.erased_bodies or None,
    }
    for label, count in counts.items():
        if count is not None:
            click.echo(f"{count:>12,} {label}")
    if archive := report.archive:
        before, at = utc_time(archive.before), utc_time(archive.time * 10**9)
        click.echo(f"It is archive {archive.number}, of entries before {before}, signed at {at}.")
    elif report.export_time:
        click.echo(f"The export was signed at {utc_time(report.export_time * 10**9)}.")
    for seconds in sorted(report.restores):
        at = utc_time(seconds * 10**9)
        click.echo(f"The store was restored at {at}. It lacks what was written after its backup.")
    for path in report.ignored_archives:
        click.echo(
            f"{plain(path)} was not needed: it is a copy, is out of range, or took no effect."
        )
    if earlier := report.follows:
        click.echo(
            f"Not checked: the entries before {utc_time(earlier.before)}, which were moved to "
            f"archives up to number {earlier.number}. --archive takes those files."
        )
    for what in report.not_checked:
        click.echo(f"Not checked: {what}.")
    if report.uncovered:
        click.echo(
            "No outside checkpoint (--checkpoints) covers these, so they could have been added or "
            "rewritten. --require-covered makes that a failure:"
        )
    for gap in report.uncovered[:_SHOWN]:
        click.echo(f"  chain {plain(gap.chain)}, entries {gap.first} to {gap.last}")
    if len(report.uncovered) > _SHOWN:
        click.echo(f"  and {len(report.uncovered) - _SHOWN:,} more chains. --json lists them.")
