"""Backing up, restoring and confirming, as the manual says, with a real runtime."""

import json
import shutil

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.actions import admin, new_token, refusal, token_for
from tests.harness import serving
from toolcell import Outcome
from toolcell.v1 import admin_pb2

CONFIG = """
sandbox.warm = 1
roles.app = {rights = ["call"], tools = ["calculate"]}
callers.svc.role = "app"
callers.other.role = "app"

[[rules]]
name = "review"
tools = ["calculate"]
when = "args.expression == '70'"
effect = "require_approval"
"""


def serves(rt):
    with grpc.insecure_channel(rt.address) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    return reply.status == reply.SERVING


def test_a_restore_neither_runs_a_call_again_nor_revives_a_credential(tmp_path):
    def call(token, expression="1", **options):
        return rt.client(token=token).call("calculate", {"expression": expression}, **options)

    with serving(tmp_path, CONFIG) as rt:
        good, disabled = token_for(rt, "svc"), token_for(rt, "other")
        revoked, _, revoke = new_token(rt, "svc")
        waiting = call(good, "70", request_id="r")
        said = rt.cli("audit", "backup", "B").stdout
        assert str(rt.home / "keys") in said
        assert [path.name for path in (tmp_path / "B/keys").iterdir()] == ["public.pem"]
        for home, bodies in (rt.home, 2), (tmp_path / "elsewhere", 0):
            report = rt.cli("audit", "verify", "B", "--json", env={"TOOLCELL_HOME": str(home)})
            assert json.loads(report.stdout)["bodies"] == bodies
        assert "OK" in rt.cli("approvals", "approve", waiting.call_id).stdout
        revoke()
        admin(rt).Disable(admin_pb2.DisableRequest(subject={"caller": "other"}))
        rt.stop()
        for path in rt.home.glob("toolcell.db*"):
            path.unlink()
        shutil.copy(tmp_path / "B/toolcell.db", rt.home)
        rt.start()

        assert "confirm-restore" in rt.log() and "restored" in rt.status().store_problem
        assert not serves(rt)
        assert refusal(lambda: call(good)) == refusal(lambda: call(None)) == "STORE_RESTORED"
        assert rt.cli("approvals", "approve", waiting.call_id).returncode == 1
        assert rt.cli("audit", "confirm-restore", input="n\n").returncode == 1
        assert rt.cli("audit", "confirm-restore", "--keep-tokens", "--yes").returncode == 0

        assert serves(rt) and call(good).outcome == Outcome.OK
        repeat = call(good, "70", request_id="r")
        assert (repeat.call_id, repeat.outcome) == (waiting.call_id, Outcome.UNKNOWN)
        assert refusal(lambda: call(revoked)) == "BAD_CREDENTIAL"
        assert refusal(lambda: call(disabled)) == "CALLER_DISABLED"
        assert "store.restored" in rt.cli("audit", "events", "-n", "50").stdout
        assert rt.cli("audit", "verify").returncode == 0
