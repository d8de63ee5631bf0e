"""`toolcell audit erase` against two real runtimes that share a store."""

from contextlib import ExitStack

import pytest

import toolcell
from tests.harness import Site, eventually, serving
from tests.postgres import postgres
from tests.store import remains
from toolcell.v1 import conversations_pb2, conversations_pb2_grpc, erasure_pb2, erasure_pb2_grpc

CONFIG = """
store.url = "{url}"
store.keys = "{keys}"
sandbox.warm = 0
[[rules]]
name = "ask"
tools = ["calculate"]
effect = "require_approval"
"""
# tests/store/test_erasure.py searches PostgreSQL's files in every run.
ON_POSTGRES = pytest.param("postgres", marks=[pytest.mark.postgres, pytest.mark.integration])


def use(site, name):
    """Leaves a call with files, a conversation, a snapshot and a workspace that runs."""
    client = site.client(end_user=name)
    workspace = client.workspace()
    workspace.put(f"{name}.txt", name.encode())
    code = f"kept = open('{name}.txt').read(); open('out', 'w').write(kept); print(kept)"
    call = workspace.call("run_python", {"code": code}, request_id=f"{name}-1")
    assert call.stdout.strip() == name.encode()
    workspace.snapshot()
    turn = conversations_pb2.AppendConversationRequest(
        conversation_id=name, entries=[name.encode()]
    )
    client.service(conversations_pb2_grpc.ConversationsStub).AppendConversation(turn)
    return workspace


@pytest.mark.parametrize("kind", ["sqlite", ON_POSTGRES])
def test_a_person_is_erased_from_every_replica_and_every_stored_byte(kind, tmp_path):
    with ExitStack() as stack:
        server = stack.enter_context(postgres()) if kind == "postgres" else None
        url = server.url() if server else f"sqlite:///{tmp_path}/store/toolcell.db"
        config = CONFIG.format(url=url, keys=tmp_path / "keys")
        one, other = (stack.enter_context(serving(tmp_path / each, config)) for each in "ab")
        hers, his = use(other, "Zelda"), use(other, "Yusuf")

        def everything():
            return remains.decrypted(url, tmp_path / "keys", [one.home, other.home])

        with pytest.raises(toolcell.RpcError, match="RIGHT_OPERATE"):
            erasure = one.client().service(erasure_pb2_grpc.ErasureStub)
            erasure.ErasePerson(erasure_pb2.ErasePersonRequest(end_user="Zelda"))
        waiting = other.client(end_user="zelda").call("calculate", {"expression": "1"})
        refused = one.cli("audit", "erase", "--end-user", "ZELDA", "--yes")
        assert refused.returncode == 1 and waiting.call_id in refused.stderr
        other.operator().cancel_call(waiting.call_id)
        declined = one.cli("audit", "erase", "--end-user", "ZELDA", input="n\n")
        assert declined.returncode == 1 and "Snapshots" in declined.stdout
        theirs, twins = (remains.secrets_about(name, everything()) for name in ("Zelda", "Yusuf"))
        assert len(theirs) > 8
        running = set(other.containers())

        done = one.cli("audit", "erase", "--end-user", "ZELDA", input="y\n")
        assert done.returncode == 0 and "only as person-" in done.stdout, done.stderr
        assert [each.workspace_id for each in other.operator().list_workspaces(all=True)] == [
            his.id
        ]
        eventually(lambda: running - set(other.containers()))
        assert his.call("run_python", {"code": "print(kept)"}).stdout.strip() == b"Yusuf"

        folders = [tmp_path, *([remains.postgres_files(server, url)] if server else [])]
        stored, readable = remains.raw(*folders), everything()
        assert not remains.says("Zelda", b"\n".join([stored, *readable.values()]))
        assert not [secret for secret in theirs if secret in stored]
        assert twins <= remains.secrets_about("Yusuf", readable) and remains.says("Yusuf", stored)
        verified = one.cli("audit", "verify")
        assert verified.returncode == 0 and "Intact" in verified.stdout, verified.stdout
        with pytest.raises(toolcell.RpcError, match="has been erased"):
            one.client(end_user="zelda").call("run_python", {"code": "1"}, request_id="Zelda-1")
        with pytest.raises(toolcell.WorkspaceError):
            hers.list()


def test_it_needs_no_serving_runtime_and_says_when_it_knows_nobody(tmp_path):
    done = Site(tmp_path).cli("audit", "erase", "--end-user", "nobody", "--yes")
    assert (done.returncode, done.stdout) == (0, "The store holds nothing to erase for 'nobody'.\n")
