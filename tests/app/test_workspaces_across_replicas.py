"""Workspaces are listed, used and closed through a replica that does not hold them."""

from tests.app.test_lifecycle import pair  # noqa: F401
from toolcell.paging import pages
from toolcell.v1 import runtime_pb2, runtime_pb2_grpc


def test_any_replica_lists_moves_files_and_closes(pair):  # noqa: F811
    one, other = (site.client(end_user="lister") for site in pair)
    ids = [one.open_workspace(), other.open_workspace()]
    rpc = other.service(runtime_pb2_grpc.ToolRuntimeStub).ListWorkspaces
    listing = pages(rpc, runtime_pb2.ListWorkspacesRequest(page_size=1))
    assert [[each.workspace_id for each in page.workspaces] for page in listing] == [
        ids[:1],
        ids[1:],
    ]
    other.workspace(id=ids[0]).put("f", b"far")
    assert one.workspace(id=ids[0]).get("f") == b"far"
    operator = pair[1].operator()
    assert set(ids) <= {each.workspace_id for each in operator.list_workspaces(all=True)}
    for each in ids:
        operator.close_workspace(each)
    assert one.list_workspaces() == []
