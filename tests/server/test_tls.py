import pytest
import trustme

import toolcell
from tests.actions import refusal, token_for, tool_names
from tests.harness import eventually, free_port, serving
from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.policy.config import Server
from toolcell_runtime.server.ports import Ports

CONFIG = """
sandbox.warm = 1
roles.sums.tools = ["calculate"]
roles.code.tools = ["run_shell"]
callers.coder.role = "code"

[server]
listen = "127.0.0.1:{port}"
certificate = "server.pem"
key = "server.key"
"""
MUTUAL = """client_ca = "ca.pem"

[callers.billing]
role = "sums"
certificate_name = "billing.example.org"

[callers.other]
role = "code"
certificate_name = "other.example.org"
"""


def issue(ca, folder, name, *identities):
    leaf = ca.issue_cert(*identities)
    paths = {"certificate": folder / f"{name}.pem", "key": folder / f"{name}.key"}
    leaf.cert_chain_pems[0].write_to_path(paths["certificate"])
    leaf.private_key_pem.write_to_path(paths["key"])
    return paths


def authority(path):
    ca = trustme.CA()
    ca.cert_pem.write_to_path(path)
    return ca


def tools_at(port, **credentials):
    """The caller's tools over a new connection, or why it was refused."""
    with toolcell.Client(f"127.0.0.1:{port}", **credentials) as client:
        return refusal(client.list_tools) or tool_names(client)


def test_tls_needs_a_token_and_its_certificate_rotates_without_a_restart(tmp_path):
    port, old, new = free_port(), tmp_path / "old.pem", tmp_path / "new.pem"
    issue(authority(old), tmp_path, "server", "127.0.0.1")
    with serving(tmp_path, CONFIG.format(port=port)) as rt:
        token = token_for(rt, "coder")
        with toolcell.Client(f"127.0.0.1:{port}", token=token, ca=old) as client:
            assert client.call("run_shell", {"command": "echo hi"}).stdout == b"hi\n"
        assert tools_at(port, ca=old) == "NO_CREDENTIAL"
        assert tools_at(port, token=token) == "UNREACHABLE"
        assert (
            "TOOLCELL_CA" in rt.cli("tools", env={"TOOLCELL_ADDRESS": f"127.0.0.1:{port}"}).stderr
        )

        (tmp_path / "server.key").write_text("half a key")
        eventually(lambda: "does not hold a PEM private key" in rt.log())
        assert tools_at(port, token=token, ca=old) == {"run_shell"}

        issue(authority(new), tmp_path, "server", "127.0.0.1")
        eventually(lambda: tools_at(port, token=token, ca=new) == {"run_shell"})
        assert tools_at(port, token=token, ca=old) == "UNREACHABLE"

        rt.configure(CONFIG.format(port=port) + 'client_ca = "new.pem"')
        eventually(lambda: "needs a restart" in rt.log())


def test_mutual_tls_names_the_caller_by_its_certificate(tmp_path):
    port, ca = free_port(), authority(tmp_path / "ca.pem")
    issue(ca, tmp_path, "server", "127.0.0.1")

    def tools_as(*names, signer=ca, token=None):
        paths = issue(signer, tmp_path, "client", *names) if names else {}
        return tools_at(port, ca=tmp_path / "ca.pem", token=token, **paths)

    with serving(tmp_path, CONFIG.format(port=port) + MUTUAL) as rt:
        token = token_for(rt, "coder")
        assert tools_as("spare.example.org", "billing.example.org") == {"calculate"}
        assert tools_as("stranger.example.org") == "NO_CREDENTIAL"
        assert tools_as("stranger.example.org", token=token) == {"run_shell"}
        assert tools_as("billing.example.org", token="wrong") == "BAD_CREDENTIAL"
        assert tools_as("billing.example.org", "other.example.org") == "BAD_CREDENTIAL"
        cut_off = ("UNREACHABLE", "CONNECTION_LOST")
        assert tools_as("billing.example.org", signer=trustme.CA()) in cut_off
        assert tools_as(token=token) in cut_off


def test_a_key_of_another_certificate_is_named_and_windows_line_ends_are_no_matter(tmp_path):
    ca = trustme.CA()
    ours, theirs = (issue(ca, tmp_path, name, "localhost") for name in ("ours", "theirs"))
    for path in ours.values():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert Ports(Server(**ours)).files() == list(ours.values())
    with pytest.raises(SetupError, match=r"theirs\.key is not the key of"):
        Ports(Server(certificate=ours["certificate"], key=theirs["key"]))
