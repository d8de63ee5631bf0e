"""`toolcell console`: opens the web console."""

import os
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import click

from toolcell_cli.connection import operator_token, runtime_address
from toolcell_cli.logs import log_warnings
from toolcell_cli.options import listen_options, scope_option, secure_url


@click.command()
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=0,
    help="The port to listen on, at 127.0.0.1. Default: any free port.",
)
@click.option("--no-browser", is_flag=True, help="Print the link without opening a browser.")
@click.option(
    "--issuer", metavar="URL", callback=secure_url, help="The OIDC issuer where people sign in."
)
@click.option(
    "--client-id",
    metavar="ID",
    help="The console's id at that issuer. Its secret, if any, goes in TOOLCELL_CLIENT_SECRET.",
)
@scope_option(
    "A scope to ask for, besides openid. Can be repeated. Default: those of email, profile and "
    "groups that the issuer offers."
)
@listen_options("The address to listen on, instead of --port. Needs --issuer.")
@click.option(
    "--url",
    metavar="URL",
    callback=secure_url,
    help="The URL that people open, with no path. Default: the address that it listens on.",
)
def command(
    port: int,
    no_browser: bool,
    issuer: str | None,
    client_id: str | None,
    scopes: list[str],
    listen: str | None,
    certificate: Path | None,
    key: Path | None,
    url: str | None,
) -> None:
    """Open tools' charts, conversations, calls, approvals and usage in a browser.

    It has your own rights, and serves only you. With --issuer, people sign in and have theirs.
    """
    import uvloop

    from toolcell_cli.console import server
    from toolcell_cli.console.code_flow import CodeFlow
    from toolcell_orchestrator.servers.address import ListenAddress
    from toolcell_runtime.credentials.issuer_client import IssuerError

    if (issuer or client_id or scopes or listen or url) and not (issuer and client_id):
        raise click.UsageError("For people to sign in, give both --issuer and --client-id.")
    if listen and port:
        raise click.UsageError("Give --listen or --port, not both.")
    at = ListenAddress.parse(listen, certificate, key) or ListenAddress(
        "127.0.0.1", port, None, None
    )
    if at.host in ("0.0.0.0", "::") and not url:
        raise click.UsageError(f"Browsers cannot open {at.host}. Give the console's --url.")
    with runtime_address() as address, suppress(KeyboardInterrupt):
        # Unlike asyncio, uvloop turns off Nagle's delay on a socket that it is handed.
        if not (issuer and client_id):
            uvloop.run(server.serve(at, address, operator_token(), open_browser=not no_browser))
            return
        log_warnings()
        origin, secret = url and _origin(url), os.environ.get("TOOLCELL_CLIENT_SECRET", "").strip()
        try:
            flow = uvloop.run(CodeFlow.discover(issuer, client_id, secret, scopes))
        except IssuerError as error:
            raise click.ClickException(str(error)) from None
        uvloop.run(server.serve_with_sign_in(at, address, flow, origin))


def _origin(url: str) -> str:
    """As a browser writes it in the Origin header."""
    parts = urlsplit(url)
    if parts.path.strip("/") or parts.query:
        raise click.BadParameter("the console needs a host of its own.", param_hint="--url")
    host = parts.netloc.lower().removesuffix(":443" if parts.scheme == "https" else ":80")
    return f"{parts.scheme}://{host}"
