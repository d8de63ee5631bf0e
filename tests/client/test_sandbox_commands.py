"""What all the sandbox adapters share, without a framework."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import toolcell
from tests.actions import approve
from tests.harness import eventually, serving
from toolcell.integrations._sandbox import Sandbox
from toolcell.v1 import approvals_pb2, approvals_pb2_grpc

CONFIG = """
sandbox.warm = 0

[[rules]]
name = "deploys"
tools = ["run_shell"]
when = 'args.command.contains("deploy")'
effect = "require_approval"
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("site"), CONFIG) as site:
        yield site


@pytest.fixture
def sandbox(site):
    with toolcell.Client(site.address) as client, client.workspace("run_shell") as workspace:
        yield Sandbox(client, workspace.id)


def test_a_command_waits_for_approval_and_keeps_its_output(site, sandbox):
    with ThreadPoolExecutor() as threads, site.operator() as operator:
        running = threads.submit(sandbox.run_script, "echo deploy; seq 1000000; exit 3")
        approvals = operator.service(approvals_pb2_grpc.ApprovalsStub)
        request = approvals_pb2.ListApprovalsRequest()
        [waiting] = eventually(lambda: approvals.ListApprovals(request).calls)
        approve(site, waiting.call_id)
        done = running.result()
    assert (done.exit_code, done.stdout[:7], done.truncated) == (3, b"deploy\n", True)


def test_a_sandbox_outlasts_its_runtime_and_logs_what_it_lost(site, sandbox, caplog):
    sandbox.put({"kept": b"yes"})
    site.stop()
    site.start()
    assert sandbox.run_script("cat kept").stdout == b"yes"
    assert "The files in /tmp/work were kept, but no others" in caplog.text
