"""The examples that give an agent files. Their READMEs' commands run with a scripted model."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import imagesize
import pytest

from tests.egress.servers import http_server, reply
from tests.harness import TOOLCELL, Site
from tests.images.wheelhouse import wheel
from tests.installs import uv
from tests.orchestrator.scripted import ScriptedModel, call

pytestmark = [pytest.mark.integration, pytest.mark.timeout(1200)]

EXAMPLES = Path(__file__).parents[2] / "examples"
READ = """
import pandas as pd
sales = pd.read_excel("sales.xlsx", sheet_name="Sales")
sales.head(3)
"""
DRAW = """
import matplotlib.pyplot as plt
month = sales.Date.dt.strftime("%Y-%m").rename("Month")
table = sales.pivot_table("Revenue", month, "City", "sum")
table.plot.bar(stacked=True, title="Revenue by month", ylabel="Revenue", rot=45)
plt.savefig("chart.png", bbox_inches="tight")
totals = table.sum(axis=1)
with open("report.md", "w") as report:
    print(f"The best month was {totals.idxmax()}, with {totals.max():,.2f}.", file=report)
    print("", "![Revenue by month](chart.png)", "", table.to_markdown(), sep="\\n", file=report)
"""


def follow_the_readme(folder, script):
    """Runs the example's commands. Returns the model's last request."""
    site = Site(folder, None, home=folder.parent / "home")
    commands = re.search(r"```sh\n(.*?)```", (folder / "README.md").read_text(), re.S)[1]
    with ScriptedModel(script) as model:
        env = site.env | {
            "PATH": f"{Path(TOOLCELL).parent}:{os.environ['PATH']}",
            "TOOLCELL_MODEL": "anthropic:scripted",
            "TOOLCELL_BASE_URL": model.url,
            **{f"GIT_{who}_NAME": "Example" for who in ("AUTHOR", "COMMITTER")},
            **{f"GIT_{who}_EMAIL": "example@example.com" for who in ("AUTHOR", "COMMITTER")},
        }
        subprocess.check_call(["bash", "-ec", commands], cwd=folder, env=env)
    assert not model.refusals
    return model.requests[-1]


def test_a_spreadsheet_becomes_a_chart_and_a_report(tmp_path):
    folder = shutil.copytree(EXAMPLES / "spreadsheet", tmp_path / "example")
    script = [[call("run_python_data", code=code)] for code in (READ, DRAW)]
    request = follow_the_readme(folder, [*script, "November was best."])

    read, drawn = map(json.loads, request.results)
    assert "sales.xlsx" in request.prompts[0]
    assert "東京" in read["stdout"]
    assert "stderr" not in drawn, "a missing glyph gives a warning"
    assert json.dumps(request.body).count("image/png") == 1
    assert sorted(os.listdir(folder / "out")) == ["chart.png", "report.md"]
    assert min(imagesize.get(folder / "out/chart.png")) > 400
    assert (
        (folder / "out/report.md")
        .read_text()
        .startswith("The best month was 2026-11, with 8,162.50.")
    )


@pytest.fixture
def index(tmp_path):
    """A package index on loopback, with the code of the example's real dependency."""
    requirements = EXAMPLES / "repository/project/requirements.txt"
    uv("pip", "install", "--quiet", "--target", tmp_path / "real", "-r", requirements)
    code = (tmp_path / "real/inflection/__init__.py").read_text()
    wheel(tmp_path, "inflection", version="0.5.1", code=code)
    [file] = tmp_path.glob("*.whl")
    with http_server() as server:
        page = f'<a href="/{file.name}">{file.name}</a>'.encode()
        server.routes["/simple/inflection/"] = reply(page, Content_Type="text/html")
        server.routes[f"/{file.name}"] = reply(file.read_bytes())
        yield server


def test_a_repository_is_fixed_through_a_timeout_and_a_restart(tmp_path, index):
    folder = shutil.copytree(EXAMPLES / "repository", tmp_path / "example")
    config = (
        (folder / "toolcell.toml").read_text().replace("https://packages.example.com", index.url)
    )
    config = config.replace("packages.example.com", index.host)
    config = config.replace("[grants.run_python]", "[grants.run_python]\nlimits.time_seconds = 2")
    (folder / "toolcell.toml").write_text(config)
    # The grant makes 127.0.0.1 mean the index's host, so the sandbox's own name is localhost.
    wait = "until curl -sf localhost:8000/1/a; do sleep 0.1; done"
    start = f"../venv/bin/python server.py &>/dev/null & {wait}"
    steps = {
        "install": call(
            "run_shell",
            command="python3 -m venv --without-pip venv && cd project && "
            "pip --python ../venv/bin/python install -r requirements.txt",
        ),
        "start": call("run_shell", command=start),
        "hang": call("run_python", code="import time; time.sleep(600)"),
        "test": call("run_shell", command="pytest -q"),
        "restart": None,
        "view": call("view_file", path="project/server.py"),
        "edit": call("edit_file", path="project/server.py", old_string="> 1", new_string="!= 1"),
        "start again": call("run_shell", command=f"cd project; {start}"),
        "test again": call("run_shell", command="pytest -q && git diff > ../fix.patch"),
    }
    script = [[step] if step else "One test fails." for step in steps.values()]
    request = follow_the_readme(folder, [*script, "Fixed."])

    names = [name for name, step in steps.items() if step]
    told = dict(zip(names, request.results, strict=True))
    assert "Successfully installed inflection-0.5.1" in told["install"]
    assert json.loads(told["hang"])["error"] == "TIMEOUT"
    assert "1 failed, 2 passed" in told["test"], "the server outlives the timeout"
    assert "files in /tmp/work were kept" in json.loads(told["view"])["notes"][0]
    assert "3 passed" in told["test again"]
    assert "count != 1" in (folder / "project/server.py").read_text()
    saved = [path.relative_to(folder / "out") for path in folder.glob("out/**/*.*")]
    assert sorted(map(str, saved)) == ["fix.patch", "project/server.py"]
