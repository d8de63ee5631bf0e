import click

from toolcell.paging import pages
from toolcell.v1 import admin_pb2 as api
from toolcell.v1.admin_pb2_grpc import AdminStub
from toolcell_cli.operator_api import make_stdout_private, operator_stub
from toolcell_cli.output import json_option, print_json, print_table, utc_time

_DAYS = click.FloatRange(0, min_open=True)
_no_expiry_option = click.option(
    "--no-expiry", is_flag=True, help="Keep the token valid until it is revoked."
)


@click.group()
def command() -> None:
    """Create, list, rotate, revoke and reinstate callers' tokens."""


@command.command()
@click.argument("caller")
@click.option("--days", type=_DAYS, help="How many days the token is valid. Default: 90.")
@_no_expiry_option
@json_option
def create(caller: str, days: float | None, no_expiry: bool, as_json: bool) -> None:
    """Create a token for a CALLER named in toolcell.toml.

    Only the token is printed to stdout, and it cannot be shown again.
    """
    request = api.CreateTokenRequest(
        caller=caller, lifetime_seconds=(days or 0) * 86_400, never_expires=no_expiry
    )
    with operator_stub(AdminStub) as stub:
        reply = stub.CreateToken(request)
    _print_new(reply.token, reply.secret, as_json)


@command.command()
@click.argument("token_id")
@click.option(
    "--overlap-hours",
    type=click.FloatRange(0),
    help="How many more hours the old token is valid. 0 ends it now. Default: 24.",
)
@click.option(
    "--days",
    type=_DAYS,
    help="How many days the new token is valid. Default: the old token's lifetime, else 90.",
)
@_no_expiry_option
@json_option
def rotate(
    token_id: str, overlap_hours: float | None, days: float | None, no_expiry: bool, as_json: bool
) -> None:
    """Replace a token, without ending its calls and workspaces.

    Only the new token is printed to stdout.
    """
    request = api.RotateTokenRequest(
        token_id=token_id,
        lifetime_seconds=(days or 0) * 86_400,
        never_expires=no_expiry,
        overlap_seconds=None if overlap_hours is None else overlap_hours * 3600,
    )
    with operator_stub(AdminStub) as stub:
        reply = stub.RotateToken(request)
    end = utc_time(reply.replaced.expire_unix_nano)
    click.echo(f"The old token, {reply.replaced.token_id}, works until {end}.", err=True)
    _print_new(reply.token, reply.secret, as_json)


@command.command("list")
@json_option
def list_(as_json: bool) -> None:
    """List the tokens that have not been revoked."""
    with operator_stub(AdminStub) as stub:
        listing = pages(stub.ListTokens, api.ListTokensRequest())
        tokens = [token for page in listing for token in page.tokens]
    rows = [_row(token) for token in sorted(tokens, key=lambda token: token.create_unix_nano)]
    if as_json:
        print_json(rows)
    else:
        headers = ("ID", "CALLER", "MADE BY", "MADE", "EXPIRES", "REPLACED BY", "SUSPENDED")
        shown = (row | {"expires": row["expires"] or "never"} for row in rows)
        print_table(headers, ([cell or "" for cell in row.values()] for row in shown))
        if any(row["suspended"] for row in rows):
            click.echo(
                "A suspended token stopped working when its caller was removed from toolcell.toml. "
                "`toolcell tokens reinstate ID` brings it back.",
                err=True,
            )


@command.command()
@click.argument("token_id")
def revoke(token_id: str) -> None:
    """Revoke a token, and end its running calls, waiting calls and workspaces.

    To replace a token that has not leaked, use `toolcell tokens rotate`, which keeps those.
    """
    with operator_stub(AdminStub) as stub:
        reply = stub.RevokeToken(api.RevokeTokenRequest(token_id=token_id))
    click.echo("Revoked.")
    click.echo(
        f"Calls that this ends: {reply.running_calls} running, {reply.waiting_calls} waiting for "
        "approval. To replace a token and keep its calls, use `toolcell tokens rotate` instead.",
        err=True,
    )


@command.command()
@click.argument("token_id")
def reinstate(token_id: str) -> None:
    """Bring back a token that was suspended when its caller was removed.

    Put the caller back in toolcell.toml first.
    """
    with operator_stub(AdminStub) as stub:
        token = stub.ReinstateToken(api.ReinstateTokenRequest(token_id=token_id)).token
    click.echo(f"Reinstated the token {token.token_id} of {token.caller}.")


def _print_new(token: api.Token, secret: str, as_json: bool) -> None:
    make_stdout_private()
    if as_json:
        print_json(_row(token) | {"secret": secret})
        return
    end = utc_time(token.expire_unix_nano) if token.expire_unix_nano else "it is revoked"
    click.echo(f"Token {token.token_id} works until {end}, and cannot be shown again:", err=True)
    click.echo(secret)


def _row(token: api.Token) -> dict[str, str | None]:
    return {
        "token_id": token.token_id,
        "caller": token.caller,
        "creator": token.creator,
        "created": utc_time(token.create_unix_nano),
        "expires": utc_time(token.expire_unix_nano) if token.expire_unix_nano else None,
        "replaced_by": token.replaced_by or None,
        "suspended": utc_time(token.suspend_unix_nano) if token.suspend_unix_nano else None,
    }
