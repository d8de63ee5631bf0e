"""LangChain's published suite, with the fixture that it asks for."""

import pytest
from langchain_tests import integration_tests

import toolcell
from toolcell.integrations.deepagents import ToolcellSandbox


class TestToolcell(integration_tests.SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    def sandbox(self):
        with toolcell.Client() as client, client.workspace("run_shell") as workspace:
            yield ToolcellSandbox(client, workspace.id)
