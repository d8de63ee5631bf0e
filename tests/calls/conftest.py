import pytest

from tests.calls.tools import write_tool
from tests.harness import serving

CONFIG = """
tool_folders = ["tools"]
[sandbox]
warm = 3
[grants.flaky]
pin = false
retries = 2
[grants.failing]
pin = false
retries = 1
fallback = "echo"
[grants.to_risky]
pin = false
fallback = "risky"
[grants.to_nothing]
pin = false
fallback = "nothing"
[grants.to_careless]
pin = false
fallback = "careless"
[grants.to_unfit]
pin = false
fallback = "echo"
[grants.single]
pin = false
max_concurrency = 1
"""

FAILING = 'print("tried"); raise ToolError("The service is busy.", transient=True)'
PASSWORD = "string password = 2 [(toolcell.v1.sensitive) = true];"
REPEATS_PASSWORD = 'raise ToolError("Wrong password " + others["password"])'


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """A runtime with a pool of three, and a tool for each way that a call can go."""
    folder = tmp_path_factory.mktemp("calls")
    write_tool(folder, "echo")
    write_tool(folder, "failing", FAILING)
    write_tool(folder, "unretried", FAILING)
    write_tool(folder, "flaky", 'raise ToolError("No.", transient=text == "transient")')
    write_tool(folder, "risky", options="requires_approval: true")
    write_tool(folder, "wrong", 'return {"text": 5}')
    write_tool(
        folder, "single", 'a = time.time(); time.sleep(.3); return {"text": f"{a} {time.time()}"}'
    )
    write_tool(folder, "login", REPEATS_PASSWORD, fields=PASSWORD)
    write_tool(folder, "careless", REPEATS_PASSWORD, fields="string password = 2;")
    write_tool(folder, "to_risky", FAILING, options="requires_approval: true")
    write_tool(folder, "to_nothing", FAILING)
    write_tool(folder, "to_careless", FAILING, fields=PASSWORD)
    write_tool(folder, "to_unfit", FAILING, fields=PASSWORD)
    with serving(folder, CONFIG) as runtime:
        yield runtime


@pytest.fixture
def client(site):
    return site.client()
