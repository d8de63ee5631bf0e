"""What programs that wrap a workspace rely on."""

import pytest

from tests.harness import serving


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("site")) as site, site.client() as client:
        yield client.workspace("run_shell")


@pytest.mark.parametrize("stream", [1, 2])
@pytest.mark.parametrize(("size", "truncated"), [(2000, False), (2001, True)])
def test_a_call_says_whether_its_output_was_cut(workspace, stream, size, truncated):
    command = f"head -c {size} /dev/zero >&{stream}"
    call = workspace.call("run_shell", {"command": command}, output_bytes=2000)
    assert (call.outcome, call.output_truncated) == ("OK", truncated)
