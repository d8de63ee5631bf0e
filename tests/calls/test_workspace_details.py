"""What programs that wrap a workspace rely on."""

import pytest

from tests.harness import serving


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    with serving(folder, "sandbox.warm = 0") as site, site.client() as client:
        yield client.workspace("run_shell")


@pytest.mark.parametrize("stream", [1, 2])
@pytest.mark.parametrize(("size", "truncated"), [(2000, False), (2001, True)])
def test_a_call_says_whether_its_output_was_cut(workspace, stream, size, truncated):
    command = f"head -c {size} /dev/zero >&{stream}"
    call = workspace.call("run_shell", {"command": command}, output_bytes=2000)
    assert (call.outcome, call.output_truncated) == ("OK", truncated)


def test_a_path_that_climbs_out_of_a_link_means_what_it_means_to_the_shell(workspace):
    workspace.put_many({"a/b/c": b"", "a/x": b"inner", "x": b"outer"}, links={"link": "a/b"})
    paths = ["link/../x", "./x", "/tmp/work/a/b/../../x", "../work/x"]
    assert list(workspace.get_many(paths).values()) == [b"inner", b"outer", b"outer", b"outer"]
    workspace.put_many({"link/../x": b"new ", "/tmp/y": b"far "}, links={"link/../z": "x"})
    call = workspace.call("run_shell", {"command": "cat link/../x /tmp/y a/z x"})
    assert call.stdout == b"new far new outer"
