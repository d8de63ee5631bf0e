"""Schemathesis sends valid and invalid requests to every operation in the OpenAPI document."""

import subprocess

import pytest

from tests.installs import CACHE, python_environment
from tests.server.http_site import serving_http

CONTRACT = """
syntax = "proto3";
package shop;
import "buf/validate/validate.proto";
import "toolcell/v1/tool.proto";

service Shop {
  // Gives an order back.
  rpc Check(Order) returns (Order) {
    option (toolcell.v1.tool) = {handler: "handler:run" read_only: true};
  }
}
message Order {
  // Who ordered.
  string name = 1 [(buf.validate.field).string.max_len = 20];
  // How many of each item.
  map<string, int32> counts = 2;
  // The orders that it is made of.
  repeated Order parts = 3;
}
"""
CONFIG = """
tool_folders = ["tools"]
sandbox.warm = 1
roles.app.tools = ["check"]
callers.app.role = "app"
grants.check.pin = false
"""
# These two assume that a request's validity decides its status. Here, bad arguments are a recorded
# call and answer 200, and a request that fits the schema can still be refused, as for a bad token.
NOT_APPLICABLE = "negative_data_rejection,positive_data_acceptance"


@pytest.mark.integration
@pytest.mark.timeout(900)
def test_every_answer_fits_the_document_and_none_is_a_fault(tmp_path):
    python = python_environment(CACHE / "schemathesis", "schemathesis==4.32.5")
    tool = tmp_path / "tools" / "check"
    tool.mkdir(parents=True)
    (tool / "check.proto").write_text(CONTRACT)
    (tool / "handler.py").write_text("def run(**order):\n    return order\n")
    with serving_http(tmp_path, CONFIG) as rt:
        command = [python.with_name("schemathesis"), "run", f"{rt.url}/v1/openapi.json"]
        command += ["--header", f"Authorization: Bearer {rt.token}", "--checks", "all"]
        command += ["--exclude-checks", NOT_APPLICABLE, "--max-examples", "25", "--seed", "1"]
        command += ["--suppress-health-check", "too_slow", "--request-timeout", "60"]
        subprocess.check_call(command, cwd=tmp_path, env=rt.env | {"no_proxy": "127.0.0.1"})
        assert "Traceback" not in rt.log()
