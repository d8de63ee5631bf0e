"""Finds the calls that an adapter made."""

import toolcell
from tests.harness import eventually
from toolcell.v1 import audit_pb2, audit_pb2_grpc


def recorded(site, model_call_id):
    """The ledger's records of the calls that have this id from the model."""
    with toolcell.Client(site.address, token=site.operator_token) as operator:
        audit = operator.service(audit_pb2_grpc.AuditStub)
        records = audit.ListRecords(audit_pb2.ListRecordsRequest(page_size=500)).records
    return [record for record in records if record.intent.model_call_id == model_call_id]


def records_of(site, model_call_id):
    """The same, once there is at least one."""
    return eventually(lambda: recorded(site, model_call_id), interval=0.2)


def call_id_of(site, model_call_id):
    [record] = records_of(site, model_call_id)
    return record.intent.call_id
