"""What an operator or a caller does with a running runtime, for the tests of every folder."""

import toolcell
from toolcell.v1 import admin_pb2, admin_pb2_grpc, approvals_pb2, approvals_pb2_grpc


def admin(rt):
    return rt.operator().service(admin_pb2_grpc.AdminStub)


def token_for(rt, caller, **options):
    return new_token(rt, caller, **options)[0]


def new_token(rt, caller, **options):
    """Its secret, its id, and a function that revokes it."""
    made = admin(rt).CreateToken(admin_pb2.CreateTokenRequest(caller=caller, **options))
    revocation = admin_pb2.RevokeTokenRequest(token_id=made.token.token_id)
    return made.secret, made.token.token_id, lambda: admin(rt).RevokeToken(revocation)


def refusal(attempt):
    """The reason for which the runtime refuses, or None if it does not."""
    try:
        attempt()
    except toolcell.RpcError as error:
        return error.reason or error.code.name
    return None


def tool_names(client):
    return {tool.name for tool in client.list_tools()}


def approve(rt, call_id, wait=False):
    """Approves as the operator. With `wait`, it returns only when the call has ended."""
    approvals = rt.operator().service(approvals_pb2_grpc.ApprovalsStub)
    return approvals.ApproveCall(approvals_pb2.ApproveCallRequest(call_id=call_id, wait=wait))
