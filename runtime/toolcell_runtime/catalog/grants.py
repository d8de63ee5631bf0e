"""Compares what a contract needs with what the operator granted, and says what is missing."""

import json
from collections.abc import Collection
from typing import Any

from pydantic import ValidationError

from toolcell.v1 import tool_pb2
from toolcell_runtime.catalog.config import CatalogConfig, Grant, Pin
from toolcell_runtime.contracts import Contract
from toolcell_runtime.contracts.names import normalized_name
from toolcell_runtime.core.caller import (
    SCRIPT_TOOL,
    ToolSet,
    reviewed_tools,
    runs_any_code,
)
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.core.limits import SCRIPT_SECONDS, Limits
from toolcell_runtime.images import Program, pinned_name

_EMPTY_GRANT = Grant()


def wanted(contract: Contract, config: CatalogConfig, *, built_in: bool) -> bool:
    """False for a built-in tool that needs a grant and has none, which is not an error."""
    if not built_in or runs_any_code(contract.name) or contract.options.category == "workspace":
        return True
    return contract.name in reviewed_tools(config.grants)


def script_loophole(config: CatalogConfig, disabled: Collection[str]) -> str:
    """Why run_script is not served: it would be a way round a restriction on run_python.

    Empty if there is no such restriction, or if the operator has written run_script a grant.
    """
    python = "run_python"
    restrictions = [
        f"the rule {rule.name}"
        for rule in config.rules
        if rule.effect != "allow"
        and python in ToolSet(rule.tools)
        and SCRIPT_TOOL not in ToolSet(rule.tools)
    ]
    if python in config.grants and config.grants[python].requires_approval:
        restrictions.append(f"requires_approval in [grants.{python}]")
    if python in disabled:
        restrictions.append("`toolcell disable`")
    if not restrictions or SCRIPT_TOOL in config.grants:
        return ""
    return (
        f"It is not served, because it runs any Python code, and {restrictions[0]} restricts only "
        f"{python}. Restrict it as you see fit, and add the line [grants.{SCRIPT_TOOL}]."
    )


def pin_of(contract: Contract, program: Program) -> Pin:
    return Pin(
        image=pinned_name(program.source), contract=contract.digest, code=program.code_digest
    )


def granted(contract: Contract, config: CatalogConfig, *, built_in: bool) -> tuple[Grant, Limits]:
    """The grant and limits that the tool runs with. Raises SetupError if it cannot be served."""
    name, defaults = contract.name, config.limits
    written = config.grants.get(name)
    grant = written or _EMPTY_GRANT
    if name == SCRIPT_TOOL and "time_seconds" not in defaults.model_fields_set:
        defaults = defaults.model_copy(update={"time_seconds": SCRIPT_SECONDS})
    limits = defaults.model_copy(update=grant.limits.model_dump(exclude_unset=True))
    if lines := missing_lines(name, contract.options.needs, grant, limits):
        if not built_in and grant.pin is None:
            lines.append(f"# Then run `toolcell accept {name}`, or add, if the tool is your own:")
            lines.append("# pin = false")
        raise SetupError(
            f"{name} needs more than it was granted. To grant it, put this in toolcell.toml:\n\n"
            + "\n".join([f"[grants.{name}]", *lines])
        )
    if grant.fallback == name:
        raise SetupError(f"[grants.{name}]: a tool cannot be its own fallback.")
    if written and grant.pin is None and not built_in:
        raise SetupError(
            f"{name} has a grant that is not tied to a version of it. Run `toolcell accept {name}` "
            f"to review and pin it, or add `pin = false` under [grants.{name}] if it is your own."
        )
    return grant, limits


def unreviewed_matches(config: CatalogConfig, tools: Collection[str]) -> dict[str, str]:
    """By name, the tools that a role's pattern would match once reviewed, and the remedy."""
    notices = {}
    for role_name, role in config.roles.items():
        if "call" in role.rights and role.tools:
            matched = ToolSet(role.tools, code_by_name_only=True)
            for name in set(tools) - reviewed_tools(config.grants) - set(role.tools):
                if name in matched:
                    notices[name] = (
                        f"A pattern in [roles.{role_name}] matches it, but reaches only tools that "
                        f"you have reviewed. Run {how_to_accept(name)}"
                    )
    return notices


def how_to_accept(name: str) -> str:
    command = f"`toolcell accept {name}`"
    return f"{command}, or add `pin = false` under [grants.{name}] if the tool is your own."


def missing_fallbacks(config: CatalogConfig, tools: Collection[str]) -> dict[str, str]:
    """By name, a warning for each tool whose fallback is not served."""
    return {
        name: f"Its fallback, {grant.fallback}, is not served. Check the name in [grants.{name}]."
        for name, grant in config.grants.items()
        if name in tools and grant.fallback and grant.fallback not in tools
    }


def changed_parts(old: Pin, new: Pin) -> list[str]:
    return [part for part in Pin.model_fields if getattr(old, part) != getattr(new, part)]


def missing_lines(tool: str, needs: tool_pb2.Needs, grant: Grant, limits: Limits) -> list[str]:
    """The lines of TOML that would cover `needs`. Each keeps what its key already grants."""
    asked = _as_grant(tool, needs)
    lines: dict[str, Any] = {}
    if hosts := [host for host in asked.hosts if not grant.covers_host(host)]:
        lines["hosts"] = [*grant.hosts, *hosts]
    for key in ("upstreams", "secrets"):
        held = getattr(grant, key)
        if names := [name for name in getattr(asked, key) if name not in held]:
            lines[key] = [*held, *names]
    for folder in asked.folders:
        if folder not in grant.folders:
            lines[f"folders.{folder}"] = "path/to/folder"
    for key, least in asked.limits.model_dump(exclude_unset=True).items():
        if least > getattr(limits, key):
            lines[f"limits.{key}"] = least
    return [f"{key} = {json.dumps(value)}" for key, value in lines.items()]


def _as_grant(tool: str, needs: tool_pb2.Needs) -> Grant:
    """Validates the author's `needs` as a grant, since an operator is asked to paste them."""
    if not needs.ByteSize():
        return _EMPTY_GRANT
    # A need below the lowest limit that can be set is always met.
    limits = {
        field.name: least
        for field, least in needs.limits.ListFields()
        if not least <= _lowest(field.name)
    }
    try:
        return Grant.model_validate(
            {
                "hosts": list(needs.hosts),
                "upstreams": list(needs.upstreams),
                "secrets": list(needs.secrets),
                "folders": dict.fromkeys(needs.folders, "/"),
                "limits": limits,
            }
        )
    except ValidationError as invalid:
        error = invalid.errors()[0]
        raise SetupError(
            f"{tool} asks for something that no grant can give, in needs.{error['loc'][0]}: "
            f"{error['msg']!r}. Its author must fix its .proto."
        ) from None


def _lowest(limit: str) -> float:
    return max(getattr(bound, "ge", 0) for bound in Limits.model_fields[limit].metadata)


def unmatched(config: CatalogConfig, tools: set[str]) -> dict[str, str]:
    """By name, a warning for each grant that names no tool, since it protects nothing.

    A name that is plainly meant for a tool that exists is a SetupError.
    """
    normalized = {normalized_name(tool): tool for tool in tools}
    missing = {}
    for name in config.grants:
        if name not in tools:
            missing[name] = f"[grants.{name}] names the tool {name}, and there is none."
            if meant := normalized.get(normalized_name(name)):
                raise SetupError(f"{missing[name]} Write {meant}.")
    return missing
