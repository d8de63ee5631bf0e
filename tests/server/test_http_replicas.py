from tests.server.http_site import CONFIG, EVENTS, events, http_client, problem, serving_http
from toolcell.v1 import restores_pb2, restores_pb2_grpc


def test_http_reaches_another_replicas_workspace_and_is_held_after_a_restore(tmp_path):
    config = f'{CONFIG}store.url = "sqlite:///{tmp_path}/shared.db"\n'
    with (
        serving_http(tmp_path / "a", config) as one,
        serving_http(tmp_path / "b", config) as other,
        http_client(other.url, other.token) as http,
    ):
        with http_client(one.url, one.token) as first:
            workspace = first.post("/v1/workspaces").json()["workspace_id"]
        run, trace = f"/v1/tools/run_python?workspace_id={workspace}", "ab" * 16
        traced = {"traceparent": f"00-{trace}-{'cd' * 8}-01"}
        assert http.post(run, json={"code": "x = 6"}, headers=traced).json()["trace_id"] == trace
        form = {"arguments": "{\"code\": \"print(x * int(open('a').read()), end='')\"}"}
        streamed = http.post(run, data=form, files={"file": ("a", b"7")}, headers=EVENTS)
        assert dict(events(streamed))["stdout"] == {"stdout": "42"}

        restores = other.operator().service(restores_pb2_grpc.RestoresStub)
        restores.ReportRestore(restores_pb2.ReportRestoreRequest())
        assert problem(http.post(run, json={"code": "x"})) == (409, "STORE_RESTORED")
