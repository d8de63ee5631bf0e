"""Which tools may run in a workspace, and which of them side by side. Pure."""

from collections.abc import Iterable

from toolcell_runtime.catalog import Tool
from toolcell_runtime.catalog.tools import is_built_in
from toolcell_runtime.core.caller import SCRIPT_TOOL, WORKSPACE_FILE_TOOLS, Caller, runs_any_code


def is_code_tool(tool: Tool) -> bool:
    return runs_any_code(tool.name) and is_built_in(tool.contract)


def works_on_files(tool: Tool) -> bool:
    """Whether it is one of Toolcell's own tools that only read and write a workspace's files."""
    return tool.contract.category == "workspace" and is_built_in(tool.contract)


def follows_workspace_approval(tool: Tool, *, brings_files: bool = False) -> bool:
    """Whether its call changes files, and so needs approval if the workspace's own tool does."""
    writes = brings_files or not tool.contract.options.read_only
    return writes and tool.grant.requires_approval is not False and works_on_files(tool)


def runs_side_by_side(tool: Tool) -> bool:
    """Whether it keeps nothing in its process between calls."""
    return works_on_files(tool) or (tool.name == "run_shell" and is_built_in(tool.contract))


def refusal(opened_for: Tool, tool: Tool, caller: Caller) -> str:
    """Why `tool` cannot run in a workspace that was opened for another. Empty if it can.

    One call can leave code for the next, so tools that share a workspace in effect share their
    grants, and can read and change each other's code.
    """
    if tool.version == opened_for.version:
        return ""
    opened = f"This workspace was opened for {opened_for.name}"
    if works_on_files(tool) and (tool.name in WORKSPACE_FILE_TOOLS or is_code_tool(opened_for)):
        allowed = caller.may_call(opened_for.name)
        return "" if allowed else f"{opened}, and its files take the right to call that tool."
    ours, theirs = opened_for.program, tool.program
    if is_code_tool(opened_for) and is_code_tool(tool):
        # The data tool's image has all that the other code tools' image has.
        has_more = opened_for.name == "run_python_data" and tool.name != opened_for.name
        has_more |= opened_for.name == SCRIPT_TOOL and tool.name != "run_python_data"
        # A script makes do with the libraries that are there.
        if (
            not has_more
            and tool.name != SCRIPT_TOOL
            and theirs.image not in (ours.image, ours.base_image)
        ):
            return f"{opened}, whose image lacks what {tool.name} needs. Open one for {tool.name}."
    elif (ours.image, ours.code_digest) != (theirs.image, theirs.code_digest):
        return f"{opened}, and {tool.name} cannot run in it. Call {tool.name} without it."
    if differences := _grant_differences(opened_for, tool):
        return (
            f"{opened}, and {tool.name} was granted other {' and '.join(differences)}. An operator "
            f"can let them share a workspace by making [grants.{tool.name}] and "
            f"[grants.{opened_for.name}] agree."
        )
    return ""


def sharing_with(opened_for: Tool, tools: Iterable[Tool], caller: Caller) -> list[str]:
    """The names of the caller's tools that can run in a code tool's workspace."""
    if not is_code_tool(opened_for):
        return []
    return [
        tool.name
        for tool in tools
        if (is_code_tool(tool) or works_on_files(tool))
        and caller.may_call(tool.name)
        and not refusal(opened_for, tool, caller)
    ]


def _grant_differences(one: Tool, other: Tool) -> list[str]:
    first, second = (
        {"folders": tool.spec.folders, **tool.egress.description} for tool in (one, other)
    )
    # The order of hosts decides their loopback ports, so it counts too.
    return [name for name in first if first[name] != second[name]]
