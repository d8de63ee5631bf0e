"""The `toolcell audit` commands for keys and backups. They use the store's files directly."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from toolcell import home
from toolcell_cli import options

if TYPE_CHECKING:
    from toolcell_runtime.store import StoreConfig


def configured_store() -> "StoreConfig":
    from toolcell_runtime.app import binding, config

    return config.load(binding.operators_configuration(home())).store


def keys_folder(named: Path | None = None) -> Path:
    return named or configured_store().keys_folder(home())


_keys_option = click.option(
    "--keys",
    "folder",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The keys folder. Default: the configured store's.",
)


@click.command()
@click.argument("folder", type=options.FOLDER)
def keygen(folder: Path) -> None:
    """Create the store's keys in FOLDER, for replicas to share. Existing keys are kept."""
    from toolcell_runtime.store import keys

    keys.make_missing(folder)
    click.echo(f"{folder} holds the keys. Name it as `keys` in [store], and keep a safe copy.")


@click.command("public-key")
@_keys_option
def public_key(folder: Path | None) -> None:
    """Print the public keys that verify checkpoints, including earlier ones."""
    from toolcell_runtime.store import keys

    found = keys.trusted_keys(keys_folder(folder))
    click.echo("".join(map(keys.public_pem, found.values())), nl=False)


@click.command("rotate-key")
@click.argument("kind", type=click.Choice(["signing", "body"], case_sensitive=False))
@_keys_option
def rotate_key(kind: str, folder: Path | None) -> None:
    """Replace the key that signs checkpoints, or the key that encrypts call bodies.

    Earlier bodies stay readable. Running runtimes use the new key without a restart.
    """
    from toolcell_runtime.store import keys

    if kind == "body":
        new = keys.rotate_body_key(keys_folder(folder))
        click.echo(
            f"The body key is now {new}. The earlier keys stay, to read what they encrypted."
        )
    else:
        new = keys.rotate_signing_key(keys_folder(folder))
        click.echo(
            f"The signing key is now {new}. Give verifiers `toolcell audit public-key` again. "
            "Unless approvals.webhook_secret_env is set, the webhook's secret changes with it: "
            "give its receiver `toolcell approvals webhook-secret` again."
        )


@click.command()
@click.argument("folder", type=click.Path(path_type=Path))
@click.option(
    "--with-keys/--without-keys",
    help="Copy the secret keys too, so that whoever has the backup can read it. Default: without.",
)
def backup(folder: Path, with_keys: bool) -> None:
    """Copy a SQLite store and its files, even while it is in use, to a new FOLDER."""
    from toolcell_runtime.store.restore.backup import back_up

    config = configured_store()
    keys = config.keys_folder(home())
    back_up(config.driver(home()), keys, folder, with_secrets=with_keys, bucket=config.s3)
    click.echo(f"Backed up to {folder}. Check it with: toolcell audit verify {folder}")
    if with_keys:
        click.echo(
            "It holds the secret keys: whoever has it can read every body and sign checkpoints. "
            "A restore also needs your toolcell.toml and tool folders."
        )
    else:
        click.echo(
            f"It holds no secret key. A restore also needs the keys folder, {keys}, and your "
            "toolcell.toml and tool folders. Keep a copy of the keys apart from the backup, or add "
            "--with-keys."
        )
