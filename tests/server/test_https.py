import ssl

import httpx2

from tests.actions import token_for
from tests.harness import eventually, free_port, serving
from tests.server.http_site import http_client
from tests.server.test_tls import CONFIG, MUTUAL, authority, issue


def test_https_takes_the_same_certificates_and_reloads_them(tmp_path):
    port, old, new = free_port(), tmp_path / "old.pem", tmp_path / "new.pem"

    def tools(ca, client=None, token=None):
        context = ssl.create_default_context(cafile=ca)
        if client:
            context.load_cert_chain(client["certificate"], client["key"])
        with http_client(f"https://127.0.0.1:{port}", token, verify=context) as http:
            try:
                answer = http.get("/v1/tools").json()
            except httpx2.TransportError:
                return "UNREACHABLE"
        return answer.get("reason") or [tool["name"] for tool in answer["tools"]]

    for path in issue(authority(old), tmp_path, "server", "127.0.0.1").values():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    clients = authority(tmp_path / "ca.pem")
    billing = issue(clients, tmp_path, "billing", "billing.example.org")
    unnamed = issue(clients, tmp_path, "unnamed", "unnamed.example.org")
    config = CONFIG.format(port=port).replace("listen =", "http =") + MUTUAL
    with serving(tmp_path, config) as rt:
        token = token_for(rt, "coder")
        assert tools(old, billing) == ["calculate"]
        assert tools(old, unnamed) == "NO_CREDENTIAL"
        assert tools(old, unnamed, token) == ["run_shell"]
        assert tools(old, None, token) == "UNREACHABLE"

        renewed = issue(authority(tmp_path / "ca.pem"), tmp_path, "next", "billing.example.org")
        issue(authority(new), tmp_path, "server", "127.0.0.1")
        eventually(lambda: tools(new, renewed) == ["calculate"])
        assert tools(old, renewed) == tools(new, billing) == "UNREACHABLE"

        rt.configure(config.replace(f":{port}", f":{free_port()}"))
        eventually(lambda: "needs a restart" in rt.log())
        assert "Traceback" not in rt.log()
