"""A runtime whose callers sign in, and a console and a browser for its people."""

import re
import signal
import subprocess
from contextlib import contextmanager

import httpx2

from tests.harness import TOOLCELL, free_port, serving
from toolcell import Outcome
from toolcell.v1 import approvals_pb2, approvals_pb2_grpc, audit_pb2, audit_pb2_grpc
from toolcell.v1.identities_pb2 import GetCallerRequest
from toolcell.v1.identities_pb2_grpc import IdentitiesStub

CONFIG = """
sandbox.warm = 1
server.listen = "127.0.0.1:{grpc}"
server.http = "127.0.0.1:{http}"
callers.helpdesk.role = "agent"
callers.ana.role = "approver"
callers.deploy.role = "admin"
{more}

[roles]
agent.tools = ["calculate", "run_python", "run_script"]
sums.tools = ["calculate"]
slow = {{ tools = ["calculate"], calls_per_second = 0.001, burst = 1 }}
approver.rights = ["approve"]
admin.rights = ["operate"]
reviewer.rights = ["approve", "audit"]

[[oidc]]
issuer = "{issuer}"
audience = ["toolcell", "https://tools.example.com/mcp"]
name_claim = "email"
roles = {{ security = "approver", staff = "agent", interns = "sums", trial = "slow" }}

[[oidc]]
issuer = "{issuer}"
audience = "console"
name_claim = "email"
roles = {{ security = "approver", staff = "reviewer", sre = "admin" }}

[[oidc]]
issuer = "{issuer}"
audience = "pods"
workloads = true
roles."system:serviceaccounts:shop" = "agent"
roles.robots = "approver"

[[rules]]
name = "review"
tools = ["calculate"]
when = "args.expression.startsWith('1000')"
effect = "require_approval"

[[rules]]
name = "unlucky"
tools = ["calculate"]
when = '''args.expression == '13' && caller.issuer == '{issuer}' && caller.role == 'agent'
  && (caller.end_user == 'wen@example.com' || caller.workload.endsWith(':bot'))'''
effect = "deny"
"""


@contextmanager
def company(folder, issuer_url, more="", edit=lambda config: config):
    """The site has `tcp`, its gRPC address, and `url`, its HTTP one."""
    grpc, http = free_port(), free_port()
    config = edit(CONFIG.format(issuer=issuer_url, grpc=grpc, http=http, more=more))
    with serving(folder, config) as site:
        site.tcp, site.url = f"127.0.0.1:{grpc}", f"http://127.0.0.1:{http}"
        yield site


def pod_token(issuer, account="bot"):
    claims = {"kubernetes.io": {"namespace": "shop"}, "email": None, "groups": None}
    return issuer.token("", aud=["pods"], sub=f"system:serviceaccount:shop:{account}", **claims)


def who(client):
    return client.service(IdentitiesStub).GetCaller(GetCallerRequest())


def record(rt, call_id):
    audit = rt.operator().service(audit_pb2_grpc.AuditStub)
    return audit.GetRecord(audit_pb2.GetRecordRequest(call_id=call_id)).record


def waiting(client):
    call = client.call("calculate", {"expression": "1000 + 1"})
    assert call.outcome is Outcome.PENDING_APPROVAL, call.error
    return call.call_id


def approve_as(client, call_id):
    request = approvals_pb2.ApproveCallRequest(call_id=call_id, wait=True)
    return client.service(approvals_pb2_grpc.ApprovalsStub).ApproveCall(request)


@contextmanager
def console(rt, issuer_url, *options, client_id="console", secret=""):
    """Gives its URL."""
    command = [TOOLCELL, "console", "--issuer", issuer_url, "--client-id", client_id, *options]
    env = rt.env | {"TOOLCELL_CLIENT_SECRET": secret}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 0


class Browser(httpx2.Client):
    """Keeps cookies and follows redirects."""

    def __init__(self, origin, **options):
        super().__init__(follow_redirects=True, trust_env=False, timeout=60, **options)
        self.origin = origin

    def submit(self, page, path_ending, origin=None, **fields):
        """Sends the form on `page` whose action ends so."""
        [action] = re.findall(f'action="([^"]*{path_ending})"', page.text)
        headers = {"origin": origin or self.origin}
        return self.post(self.origin + action, data=fields, headers=headers)
