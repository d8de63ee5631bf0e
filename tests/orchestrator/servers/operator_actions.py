"""What a test does as the operator: list open calls, approve one, and read a trace."""

from toolcell import Client, RpcError
from toolcell.v1 import admin_pb2, admin_pb2_grpc
from toolcell.v1.traces_pb2 import GetTraceRequest
from toolcell.v1.traces_pb2_grpc import TracesStub


def open_calls(site, *, pending=False):
    with Client(site.address, token=site.operator_token) as operator:
        request = admin_pb2.ListOpenCallsRequest(pending=pending)
        return list(operator.service(admin_pb2_grpc.AdminStub).ListOpenCalls(request).calls)


def spans(client, trace_id):
    try:
        return list(client.service(TracesStub).GetTrace(GetTraceRequest(trace_id=trace_id)).spans)
    except RpcError as error:
        assert error.code.name == "NOT_FOUND"
        return []
