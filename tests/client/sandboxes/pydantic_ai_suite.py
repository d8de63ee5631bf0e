"""Pydantic AI's published suite, with every optional fixture, so that no rule is skipped."""

import pytest
from pydantic_ai.workspaces.conformance import WorkspaceBackendSuite

import toolcell
from toolcell.integrations.pydantic_ai_workspace import ToolcellBackend


class TestToolcell(WorkspaceBackendSuite):
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @pytest.fixture
    def client(self):
        with toolcell.Client() as client:
            yield client

    @pytest.fixture
    def fresh_backend(self, client):
        made = []

        def fresh():
            made.append(ToolcellBackend(client))
            return made[-1]

        yield fresh
        for backend in made:
            if backend.ref:
                client.close_workspace(backend.ref.id)

    @pytest.fixture
    def backend(self, fresh_backend):
        return fresh_backend()

    @pytest.fixture
    def attach_backend(self, client):
        return lambda ref: ToolcellBackend(client, ref=ref)

    @pytest.fixture
    def destroy_environment(self, client):
        async def destroy(backend):
            client.close_workspace(backend.ref.id)

        return destroy
