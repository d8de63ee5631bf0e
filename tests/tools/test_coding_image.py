"""The code tools with `[images] coding = true`, in their real image."""

import pytest

from tests.egress.servers import http_server, reply
from tests.harness import Site, serving
from tests.images.wheelhouse import wheel

pytestmark = [pytest.mark.integration, pytest.mark.timeout(900)]

CONFIG = """
[sandbox]
warm = 0

[images]
coding = true

[grants.run_shell]
hosts = ["{index.host}"]
environment.PIP_INDEX_URL = "{index.url}/simple"

[grants.run_python]
hosts = ["{index.host}"]
environment.PIP_INDEX_URL = "{index.url}/simple"
"""


def made_wheel(folder, name):
    wheel(folder, name, code=f"NAME = {name!r}")
    path = folder / f"{name}-1.0-py3-none-any.whl"
    return path.name, path.read_bytes()


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("coding")
    name, data = made_wheel(folder, "served")
    with http_server() as index:
        page = f'<a href="/{name}">{name}</a>'.encode()
        index.routes["/simple/served/"] = reply(page, Content_Type="text/html")
        index.routes[f"/{name}"] = reply(data)
        build = Site(folder, CONFIG.format(index=index)).cli("build", timeout=800)
        assert build.returncode == 0, build.stderr
        with serving(folder, None) as rt:
            yield rt.client()


@pytest.fixture
def call(client):
    workspace = client.open_workspace("run_shell")

    def call(tool, files=None, outcome="OK", **arguments):
        done = client.call(tool, arguments, files=files or {}, workspace=workspace, timeout=30)
        assert done.outcome == outcome, (done.error, done.stderr.decode())
        return done

    yield call
    client.close_workspace(workspace)


def test_a_repository_is_edited_built_and_compared(call):
    call("run_shell", command="for c in patch ps unzip rg jq g++ pytest; do type $c || exit; done")
    source = "#include <Python.h>\r\nint main() {\r\n  return 1;\r\n}\r\n"
    call("write_file", path="src/main.c", content=source)
    call("run_shell", command="git init -q && git add . && git commit -qm First && cd src")
    assert call("search_files", pattern="return").result["matches"] == "src/main.c:3:  return 1;\n"
    call("edit_file", path="src/main.c", old_string="1;\n}", new_string="0;\n}")
    call("edit_file", path="src/main.c", old_string="return ", new_string="")
    call("edit_file", path="src/main.c", old_string="0", new_string="return 0")
    call("edit_file", path="src/main.c", old_string="absent", new_string="", outcome="TOOL_ERROR")
    assert "3\t  return 0;\n" in call("view_file", path="/tmp/work/src/main.c").result["content"]
    build = 'make -s main CFLAGS="$(python3-config --includes)" && ./main && git diff --numstat'
    assert call("run_shell", command=build).stdout == b"1\t1\tsrc/main.c\n"


def test_pip_installs_a_sent_wheel_for_a_python_that_is_already_running(call, tmp_path):
    name, data = made_wheel(tmp_path, "sent")
    call("run_python", code="import sent", outcome="TOOL_ERROR")
    assert call("run_shell", {name: data}, command=f"pip install -q {name}").stderr == b""
    assert call("run_python", code="import sent; sent.NAME").stdout == b"'sent'\n"


def test_pip_installs_from_the_granted_index_and_no_other(call):
    code = "import os; os.system('pip install -q served'); import served; served.NAME"
    assert call("run_python", code=code).stdout == b"'served'\n"
    call("run_shell", command="python3 -m venv /tmp/v && /tmp/v/bin/pip install served")
    with http_server() as other:
        call("run_shell", command=f"pip download -i {other.url} served", outcome="TOOL_ERROR")
    assert other.requests == []
