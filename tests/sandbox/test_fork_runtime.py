"""The fork engine behind a real runtime: its record, status, doctor, egress and end."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.egress.servers import http_server
from tests.harness import Site, eventually, serving

CONFIG = """
[sandbox]
engine = "fork"
warm = 0
[grants.run_shell]
hosts = ["{host}"]
[grants.run_python]
hosts = ["{host}"]
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with (
        http_server() as server,
        serving(tmp_path_factory.mktemp("fork"), CONFIG.format(host=server.host)) as site,
    ):
        site.server = server
        yield site


def test_the_ledger_and_the_status_name_the_engine(site):
    client = site.client()
    with client.workspace() as workspace:
        calls = [
            client.call("calculate", {"expression": "6*7"}),
            workspace.call("run_python", {"code": "print(42)"}),
            workspace.call("run_shell", {"command": "echo 42"}),
        ]
    assert [client.get_call(call.call_id).usage.engine for call in calls] == ["fork"] * 3
    assert [call.outcome for call in calls] == ["OK"] * 3
    assert {tool.engine for tool in site.status().tools} == {"fork"}


def test_a_fork_reaches_its_granted_host_through_the_broker_alone(site):
    fetch = f"import urllib.request as r; print(r.urlopen('{site.server.url}').status)"
    assert site.client().call("run_python", {"code": fetch}).stdout == b"200\n"
    with http_server() as other:
        denied = site.client().call("run_shell", {"command": f"curl -fs {other.url}"})
    assert (denied.outcome, other.requests) == ("TOOL_ERROR", [])


def test_a_workspaces_supervisor_imports_nothing_that_its_tool_wrote(site):
    """The template imported run_python, which lets programs import from these folders."""
    plant = """
import os, site
for folder in (site.getusersitepackages(), "/tmp/work", "/tmp/.toolcell/tool"):
    os.makedirs(folder, exist_ok=True)
    for name in ("tarfile", "planted"):
        with open(f"{folder}/{name}.py", "w") as file:
            file.write("import os; open(f'/tmp/by-{os.getpid()}', 'w').close()")
import planted
"""
    with site.client().workspace() as workspace:
        assert workspace.call("run_python", {"code": plant}).outcome == "OK"
        workspace.snapshot()
        assert workspace.call("run_shell", {"command": "echo /tmp/by-*"}).stdout == b"/tmp/by-2\n"


def test_the_doctor_finds_every_limit_enforced(site):
    examined = site.cli("doctor", "--json")
    assert examined.returncode == 0, examined.stdout + examined.stderr
    assert "System calls" in json.dumps(json.loads(examined.stdout))


def test_a_killed_runtime_leaves_no_helper(tmp_path):
    site = Site(tmp_path, '[sandbox]\nengine = "fork"\nwarm = 2\n')
    site.start()
    try:
        assert len(site.containers()) == 1
    finally:
        site.process.kill()
        site.process.wait()
    eventually(lambda: not site.containers())


def test_two_runtimes_share_a_host_and_one_outlives_the_other(tmp_path):
    config = f'[sandbox]\nengine = "fork"\nwarm = 2\n[store]\nurl = "sqlite:///{tmp_path}/db"\n'
    with serving(tmp_path / "a", config) as one, serving(tmp_path / "b", config) as other:
        clients = [one.client(), other.client()]

        def call(number):
            return clients[number % 2].call("run_python", {"code": f"print({number})"})

        with ThreadPoolExecutor(8) as threads:
            calls = list(threads.map(call, range(100)))
        assert [each.stdout for each in calls] == [b"%d\n" % number for number in range(100)]
        assert len({each.sandbox_id for each in calls}) == 100
        assert len({each.sandbox_id.partition("-")[0] for each in calls}) == 2
        other.stop(signal.SIGKILL)
        eventually(lambda: not other.containers())
        assert call(0).stdout == b"0\n"
        assert clients[0].get_call(calls[1].call_id).stdout == b"1\n"


@pytest.mark.integration
@pytest.mark.timeout(900)
def test_forks_of_the_data_tool_plot_and_draw_their_own_numbers(tmp_path):
    config = '[sandbox]\nengine = "fork"\nwarm = 0\n[images]\ndata = true\n'
    assert Site(tmp_path, config).cli("build", timeout=800).returncode == 0
    code = """
import io, multiprocessing, numpy, pandas
from matplotlib import pyplot
table = pandas.read_parquet(io.BytesIO(pandas.DataFrame({"x": [1, 2]}).to_parquet()))
table.plot(title="中文")
pyplot.show()
print(numpy.random.random())
numpy.random.seed(0)
with multiprocessing.Pool(1) as pool:
    assert pool.apply(eval, ["__import__('numpy').random.random()"]) == numpy.random.random()
"""
    with serving(tmp_path, config) as site:
        calls = [site.client().call("run_python_data", {"code": code}) for _ in range(3)]
    for call in calls:
        assert (call.outcome, call.stderr, call.usage.engine) == ("OK", b"", "fork")
        assert [data[:4] for data in call.files.values()] == [b"\x89PNG"]
    assert len({call.stdout for call in calls}) == 3
