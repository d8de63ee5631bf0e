import os
import stat
import sys
from contextlib import suppress

import click

from toolcell.v1 import admin_pb2 as api
from toolcell_cli.operating import admin, pages
from toolcell_cli.output import json_option, print_json, print_table
from toolcell_cli.review import moment


@click.group()
def command() -> None:
    """Make, list and revoke callers' tokens."""


@command.command()
@click.argument("caller")
@click.option(
    "--days",
    type=click.FloatRange(0, min_open=True),
    help="How long it works. Default: until it is revoked.",
)
@json_option
def create(caller: str, days: float | None, as_json: bool) -> None:
    """Make a token for a caller in toolcell.toml. Only the token goes to stdout."""
    request = api.CreateTokenRequest(caller=caller, lifetime_seconds=(days or 0) * 86_400)
    with admin() as stub:
        reply = stub.CreateToken(request)
    _keep_stdout_private()
    if as_json:
        print_json(_row(reply.token) | {"secret": reply.secret})
    else:
        click.echo(f"Token {reply.token.token_id}, which cannot be shown again:", err=True)
        click.echo(reply.secret)


@command.command("list")
@json_option
def list_(as_json: bool) -> None:
    """List the tokens that have not been revoked."""
    with admin() as stub:
        listing = pages(stub.ListTokens, api.ListTokensRequest())
        tokens = [token for page in listing for token in page.tokens]
    rows = [_row(token) for token in sorted(tokens, key=lambda token: token.create_unix_nano)]
    if as_json:
        print_json(rows)
    else:
        headers = ("ID", "CALLER", "MADE BY", "MADE", "EXPIRES")
        print_table(headers, ([cell or "never" for cell in row.values()] for row in rows))


@command.command()
@click.argument("token_id")
def revoke(token_id: str) -> None:
    """End a token for good."""
    with admin() as stub:
        stub.RevokeToken(api.RevokeTokenRequest(token_id=token_id))
    click.echo("Revoked.")


def _keep_stdout_private() -> None:
    """The file that a shell makes for `> app.token` is usually readable by everyone."""
    with suppress(OSError):  # It is somebody else's, who chose its mode.
        if stat.S_ISREG(os.fstat(sys.stdout.fileno()).st_mode):
            os.fchmod(sys.stdout.fileno(), 0o600)


def _row(token: api.Token) -> dict[str, str | None]:
    return {
        "token_id": token.token_id,
        "caller": token.caller,
        "creator": token.creator,
        "created": moment(token.create_unix_nano),
        "expires": moment(token.expire_unix_nano) if token.expire_unix_nano else None,
    }
