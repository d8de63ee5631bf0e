"""Decides what the template of a tool's sandboxes loads ahead of them. Pure."""

import sys

from toolcell_runtime.sandbox.requests import marshalled, setup_settings
from toolcell_runtime.sandbox.spec import Spec, unpack_bundle

# What handlers and their type conversions commonly import, which takes longer than a fork.
_COMMON_MODULES = (
    "dataclasses",
    "datetime",
    "json",
    "pathlib",
    "re",
    "typing",
    "toolcell_guest.hints",
    "toolcell_guest.returns",
)


def preload_of(spec: Spec) -> bytes:
    """The body of ADD_TEMPLATE, or nothing if the helper's first template will do.

    It holds code only for a built-in tool, since a template is privileged.
    """
    program = spec.program
    if not program.handler:
        return b""
    if spec.built_in:
        settings = setup_settings(spec)
        tool = {name: settings[name] for name in ("bundle", "handler", "interface", "environment")}
        return marshalled(modules=(), tool=tool)
    # A tool's own json.py would be hidden by a json that is already imported.
    names = {path.partition("/")[0].partition(".")[0] for path, *_ in unpack_bundle(program.bundle)}
    if names & sys.stdlib_module_names:
        return b""
    return marshalled(modules=_COMMON_MODULES, tool=None)
