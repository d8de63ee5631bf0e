"""Works out what an import writes: the folder's files, the settings and the secrets. No I/O.

A key must reach neither the folder, which people commit, nor toolcell.toml, whose grants the ledger
records. So whatever may be one becomes a secret.
"""

import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from toolcell_cli.add.keys import SECRET_NAME, looks_secret, query_without_keys, split_after_keys
from toolcell_cli.add.mcp_servers.source import Source
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.egress.config import MIN_SECRET_CHARACTERS, PLACEHOLDER
from toolcell_runtime.images.packages import APT_FILE, NPM_FILE

PACKAGE_FILES = ("requirements.txt", APT_FILE, NPM_FILE)

_PLAIN_HEADERS = ("accept", "content-type", "user-agent")
# These describe the user's own machine, and the sandbox sets its own.
_DROPPED_VARIABLE = re.compile(r"PATH|HOME|TOOLCELL_.*|.*_PROXY", re.IGNORECASE)


@dataclass
class Plan:
    name: str
    server: dict[str, Any]
    """What server.json holds, which the client in the sandbox reads."""
    files: dict[str, str] = field(default_factory=dict)
    grant: dict[str, Any] = field(default_factory=dict)
    """The `[servers.NAME]` table."""
    upstreams: dict[str, Any] = field(default_factory=dict)
    secrets: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def keep_secret(self, label: str, value: str) -> str:
        """Returns the secret's name."""
        if len(value.strip()) < MIN_SECRET_CHARACTERS:
            raise SetupError(
                f"{label} seems to be a secret, and has under {MIN_SECRET_CHARACTERS} characters, "
                "which is too few to mask. Use a longer one. If it is no secret, leave it out, and "
                f"then set it under [servers.{self.name}] in toolcell.toml."
            )
        name = re.sub(r"\W", "_", f"mcp_{self.name}_{label}", flags=re.ASCII).lower()[:60]
        if name in self.secrets:
            name += f"_{len(self.secrets)}"
        self.secrets[name] = value
        return name


def plan_for(source: Source) -> Plan:
    plan = Plan(source.name, {"fresh": source.fresh})
    if source.shell_variables:
        plan.notes.append(f"It will be given your {', '.join(source.shell_variables)}.")
    if source.url:
        _plan_remote(plan, source)
    else:
        _plan_local(plan, source)
    return plan


def _plan_local(plan: Plan, source: Source) -> None:
    environment, secrets = {}, {}
    for variable, value in source.environment.items():
        if _DROPPED_VARIABLE.fullmatch(variable):
            plan.notes.append(f"{variable} is left out, since the sandbox sets its own.")
        elif variable in source.secret_variables or looks_secret(variable, value):
            secrets[variable] = plan.keep_secret(variable, value)
        else:
            environment[variable] = value

    command = list(source.command)
    for index, word in enumerate(source.command[1:], 1):
        for variable, secret in secrets.items():
            word = word.replace(plan.secrets[secret], f"${{{variable}}}")
        option, value = _option_and_value(source.command[index - 1], word)
        is_script = "\n" in value and not SECRET_NAME.search(option)
        if "${" not in value and not is_script and looks_secret(option, value):
            variable = f"MCP_ARGUMENT_{index}"
            secrets[variable] = plan.keep_secret(f"argument {index}", value)
            word = f"{word.removesuffix(value)}${{{variable}}}"
        command[index] = word

    plan.server |= _given(command=command, secrets=secrets, image=source.image)
    plan.grant = _given(
        hosts=list(source.hosts),
        networks=list(source.networks),
        secrets=list(secrets.values()),
        environment=environment,
    )
    lists = zip(PACKAGE_FILES, (source.pip, source.apt, source.npm), strict=True)
    plan.files = {file: "\n".join(names) + "\n" for file, names in lists if names}


def _option_and_value(previous: str, word: str) -> tuple[str, str]:
    """For `--name=value` or `--name value`. The name is empty if the word follows no option."""
    if word.startswith("-"):
        option, _, value = word.partition("=")
        return option, value
    return previous if previous.startswith("-") and "=" not in previous else "", word


def _plan_remote(plan: Plan, source: Source) -> None:
    def template(label: str, value: str) -> str:
        return f"{{{plan.keep_secret(label, value)}}}"

    try:
        url = urlsplit(source.url)
    except ValueError as error:
        raise SetupError(f"The URL is not valid: {error}.") from None
    headers = {}
    for name, value in source.headers.items():
        scheme = re.match(r"((Bearer|Basic|Token) +)?", value, re.IGNORECASE)
        assert scheme
        is_long = len(value) >= MIN_SECRET_CHARACTERS and name.lower() not in _PLAIN_HEADERS
        is_secret = is_long or looks_secret(name, value)
        headers[name] = scheme[0] + template(name, value[scheme.end() :]) if is_secret else value
    query = query_without_keys(url.query, plan.keep_secret)
    login = url.password and {
        "user": unquote(url.username or ""),
        "password": template("password", unquote(url.password)),
    }
    _refuse_placeholders(source, url)
    upstream = f"mcp_{plan.name}"[:64]
    base_path, path = split_after_keys(url.path or "/", plan.keep_secret)
    plan.upstreams[upstream] = _given(
        url=f"{url.scheme}://{url.netloc.rpartition('@')[2]}{base_path}",
        methods=["POST", "GET", "DELETE"],
        paths=[path],
        headers=headers,
        query=query,
        basic_auth=login,
        networks=list(source.networks),
    )
    plan.grant = {"upstreams": [upstream]}
    # Stateless first: it takes fewer round trips, and a closed connection cancels the call.
    plan.server |= {"upstream": upstream, "path": path, "stateless": True}


def _refuse_placeholders(source: Source, url: SplitResult) -> None:
    """In an upstream, "{name}" would send any secret of that name to this server."""
    query = (value for _, value in parse_qsl(url.query))
    for value in (*source.headers.values(), *query, unquote(url.username or ""), url.path):
        if found := PLACEHOLDER.search(value):
            raise SetupError(
                f"Its URL or a header has {found[0]}. Replace that with the value, or write "
                "${NAME} in a header to use an environment variable."
            )


def _given(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value}
