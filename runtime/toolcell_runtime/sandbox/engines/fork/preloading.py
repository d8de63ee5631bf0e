"""Decides how a tool's sandboxes are forked, and what their template loads ahead. Pure."""

import functools
import sys
from collections.abc import Mapping
from typing import NamedTuple

from toolcell_runtime.sandbox.engines.jail import jail_of
from toolcell_runtime.sandbox.requests import marshalled, setup_settings
from toolcell_runtime.sandbox.spec import Spec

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


class Plan(NamedTuple):
    preload: bytes
    """The body of ADD_TEMPLATE, or nothing if the helper's first template will do."""
    jail: bytes
    settings: Mapping[str, object]
    """As Container.settings."""


@functools.lru_cache(maxsize=1024)
def plan_for(spec: Spec) -> Plan:
    """A template is privileged, so it is given code only for a built-in tool."""
    jail, settings = marshalled(**jail_of(spec)._asdict()), setup_settings(spec)
    if spec.program.handler and spec.built_in:
        tool = {name: settings[name] for name in ("bundle", "handler", "interface", "environment")}
        # Only a warm-up call finds out that a granted folder cannot be read.
        loaded = {"bundle": [], "preloaded": not spec.folders}
        return Plan(marshalled(modules=(), tool=tool), jail, loaded)
    # A tool's own json.py would be hidden by a json that is already imported.
    names = {path.partition("/")[0].partition(".")[0] for path, *_ in settings["bundle"]}
    may_shadow = names & sys.stdlib_module_names or "PYTHONPATH" in settings["environment"]
    if may_shadow or not spec.program.handler:
        return Plan(b"", jail, {})
    return Plan(marshalled(modules=_COMMON_MODULES, tool=None), jail, {})
