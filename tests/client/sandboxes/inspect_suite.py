"""Inspect's published checks, with the fixture that they ask for."""

import pytest
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from toolcell.integrations.inspect_ai import ToolcellSandboxEnvironment


@pytest.fixture
async def sandbox_env():
    environments = await ToolcellSandboxEnvironment.sample_init("checks", None, {})
    yield environments["default"]
    await ToolcellSandboxEnvironment.sample_cleanup("checks", None, environments, False)
