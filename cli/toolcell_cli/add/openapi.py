"""`toolcell add openapi`: imports an HTTP API's operations as tools."""

from pathlib import Path

import click

from toolcell_cli import options
from toolcell_cli.add.flow import add_options, staged

_MAX_NAME = 32


@click.command()
@click.argument("name")
@click.argument("document")
@click.option(
    "--url",
    required=True,
    metavar="BASE",
    help="The API's base URL. If it has no path, not even /, the document's base path is added.",
)
@click.option(
    "--only",
    multiple=True,
    metavar="ID,...",
    help="Import only these operations, by their ids or their tools' names. Default: all.",
)
@click.option(
    "--secret-env",
    metavar="VARIABLE",
    help="The environment variable that holds the API's token, key or password. Its value is "
    "copied to a file that only you can read.",
)
@click.option(
    "--secret-file",
    type=options.EXISTING_FILE,
    help="A file that holds the secret, which the runtime will read where it is.",
)
@click.option(
    "--auth",
    metavar="SCHEME",
    help="How to send the secret: a security scheme's name in the document, or bearer, basic, "
    "header:NAME or query:NAME. Default: as the document says.",
)
@click.option(
    "--prefix",
    metavar="WORD",
    help="What goes before the secret in its header, such as Bearer. Default: from the document.",
)
@click.option("--user", help="The user name, for Basic authentication.")
@click.option(
    "--client-id",
    metavar="ID",
    help="An OAuth client, whose secret is the one given. The runtime then gets and renews the "
    "API's token with the client credentials grant.",
)
@click.option(
    "--token-url",
    metavar="URL",
    help="Where that client gets its token. Default: the document's, if it is on the API's host.",
)
@click.option(
    "--scope",
    "scopes",
    multiple=True,
    help="A scope for that client to ask for. Default: those that the imported operations need.",
)
@add_options
def command(
    name: str,
    document: str,
    url: str,
    only: tuple[str, ...],
    secret_env: str | None,
    secret_file: Path | None,
    auth: str | None,
    prefix: str | None,
    user: str | None,
    client_id: str | None,
    token_url: str | None,
    scopes: tuple[str, ...],
    parent: Path | None,
    yes: bool,
) -> None:
    """Import the operations of an OpenAPI or Swagger DOCUMENT, as tools named NAME_OPERATION_ID.

    DOCUMENT is a JSON or YAML file, or its URL. Requests go through the upstream NAME, which adds
    the secret and allows only the imported operations. All but GET and HEAD need approval.
    """
    from toolcell_cli.add.openapi_folder import import_api
    from toolcell_cli.openapi.credentials import Login, OAuthClient

    if len(name) > _MAX_NAME:
        raise click.BadParameter(f"use at most {_MAX_NAME} characters.", param_hint="NAME")
    if secret_env and secret_file:
        raise click.UsageError("Give either --secret-env or --secret-file.")
    login = None
    if secret_env or secret_file:
        login = Login(secret_env, secret_file and secret_file.absolute(), auth, prefix, user)
    elif auth or prefix or user or client_id:
        raise click.UsageError("Say where the secret is, with --secret-env or --secret-file.")
    if not client_id and (token_url or scopes or client_id == ""):
        raise click.UsageError("Name the OAuth client, with --client-id.")
    if client_id and (prefix or user):
        raise click.UsageError("--client-id takes neither --prefix nor --user.")
    client = OAuthClient(client_id, token_url, scopes) if client_id else None
    wanted = [each.strip() for listed in only for each in listed.split(",") if each.strip()]
    if only and not wanted:
        raise click.BadParameter("name at least one operation.", param_hint="--only")
    with staged(name, parent, kind="openapi") as stage:
        import_api(stage, name, document, url, wanted, login, client, yes=yes)
