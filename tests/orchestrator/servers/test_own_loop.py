"""Runs the code of docs/guides/own-loop.md."""

import re
from pathlib import Path

import pytest

from tests.orchestrator.scripted import APIS, Say, call

PAGE = Path(__file__).parents[3] / "docs/guides/own-loop.md"
OPENING, *LOOPS = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.S)


@pytest.fixture(params=dict(zip(APIS, LOOPS, strict=True)).values(), ids=APIS)
def run_page(request, site, model, monkeypatch, capsys):
    monkeypatch.setenv("TOOLCELL_ADDRESS", site.address)
    for provider, url in (("OPENAI", model.url), ("ANTHROPIC", model.url.removesuffix("/v1"))):
        monkeypatch.setenv(f"{provider}_BASE_URL", url)
        monkeypatch.setenv(f"{provider}_API_KEY", "unused")

    def run():
        names = {"MODEL": "scripted"}
        exec(OPENING + request.param, names)
        names["runtime"].close()
        names["model"].close()
        return capsys.readouterr().out

    return run


def test_the_loop_gives_the_model_results_and_errors(run_page, model):
    calls = [call("run_python", code="print(6765)"), call("invented"), call("calculate")]
    model.play([calls, "It is 6765."])
    assert run_page() == "It is 6765.\n"
    printed, invented, invalid = model.requests[-1].results
    assert "6765" in printed and "UNKNOWN_TOOL" in invented and "INVALID_ARGUMENTS" in invalid
    assert "calculate" in model.requests[0].tools and not model.refusals


def test_a_reply_that_was_cut_off_ends_the_loop(run_page, model):
    model.play([Say("Let me", [call("calculate", expression="1")], cut_off=True)])
    assert run_page() == "Let me\n"
    assert len(model.requests) == 1
