import re
from pathlib import Path

import pytest

from tests.harness import Site, serving
from tests.policy.shop import PROTO, write_shop
from toolcell_runtime.catalog.config import CatalogConfig
from toolcell_runtime.catalog.loading import load_contracts


@pytest.mark.parametrize(("rpc", "served"), [("RunScript", False), ("RunOther", True)])
def test_rights_given_to_a_users_own_run_script_never_pass_to_the_built_in(tmp_path, rpc, served):
    shop = write_shop(tmp_path)
    (shop / "shop.proto").write_text(PROTO.replace("rpc Refund", f"rpc {rpc}"))
    loaded = load_contracts(CatalogConfig().model_copy(update={"tool_folders": [shop]}), tmp_path)
    assert ("run_script" in {each.name for each in loaded.contracts}) == served
    assert bool(loaded.problems) != served


def test_the_guides_example_runs_on_the_fork_engine(tmp_path, monkeypatch, capsys):
    guide = (Path(__file__).parents[2] / "docs/reference/scripts.md").read_text()
    with serving(tmp_path, 'sandbox.engine = "fork"') as rt:
        monkeypatch.setenv("TOOLCELL_ADDRESS", rt.address)
        exec(re.search(r"```python\n(.*?)```", guide, re.DOTALL)[1], {})
    assert capsys.readouterr().out.strip() == "3"


@pytest.mark.integration
@pytest.mark.timeout(900)
def test_a_script_has_the_data_image(tmp_path):
    build = Site(tmp_path, "[sandbox]\nwarm = 0\n[images]\ndata = true").cli("build", timeout=800)
    assert build.returncode == 0, build.stderr
    code = "import pandas; len(pandas.DataFrame(tools.map('calculate', [{'expression': '1'}] * 2)))"
    with serving(tmp_path, None) as rt:
        assert rt.client().call("run_script", {"code": code}).stdout == b"2\n"
