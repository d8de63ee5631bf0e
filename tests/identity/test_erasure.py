"""Erasing someone who has signed in, and whom a workload has also acted for."""

import subprocess
import sys

from tests.identity.company import approve_as, pod_token, record, waiting, who
from tests.store import remains
from toolcell.v1 import erasure_pb2, erasure_pb2_grpc

REPORTER = """
import sys
from opentelemetry import trace
from toolcell.telemetry import on_behalf_of, reporting

with reporting():
    for name in sys.argv[1:]:
        with on_behalf_of(None, name):
            trace.get_tracer("app").start_span(f"chat with {name}").end()
"""


def test_their_name_and_subject_go_from_calls_approvals_events_and_spans(rt, issuer):
    def act(name):
        own = rt.client(token=issuer.token(name, "staff"))
        email = who(own).end_user
        assert own.call("calculate", {"expression": "1"}, request_id=name).outcome == "OK"
        approved = waiting(rt.client(end_user="cy"))
        approve_as(rt.client(token=issuer.token(name, "security")), approved)
        with rt.client(token=pod_token(issuer), end_user=email).workspace() as workspace:
            workspace.snapshot()
        subprocess.run([sys.executable, "-c", REPORTER, email], env=rt.env, check=True)
        return email, approved

    def readable():
        url = f"sqlite:///{rt.home}/toolcell.db"
        return b"\n".join(remains.decrypted(url, rt.home / "keys", [rt.home]).values())

    (zelda, hers), (yusuf, his) = act("zelda"), act("yusuf")
    assert remains.says(f"chat with {zelda}", readable())
    erasure = rt.operator().service(erasure_pb2_grpc.ErasureStub)
    erasure.ErasePerson(erasure_pb2.ErasePersonRequest(end_user=zelda))
    assert not remains.says("zelda", remains.raw(rt.folder) + readable())
    assert remains.says(f"chat with {yusuf}", readable())
    assert record(rt, hers).approval.approver.startswith("oidc:")
    assert record(rt, his).approval.approver.startswith(f"{yusuf} (oidc:")
    assert rt.cli("audit", "verify").returncode == 0
