"""A real, tiny model behind llama.cpp, with the default tools and instructions."""

import os
import signal
import subprocess
from pathlib import Path

import httpx2
import platformdirs
import pytest

from tests.harness import eventually, free_port
from toolcell_orchestrator import AsyncAgent, ToolFinished

# The first run downloads llama.cpp and the model.
pytestmark = [pytest.mark.model, pytest.mark.timeout(1200)]

PROMPTS = {
    "What is 17 * 23?": ["391"],
    "What are 12 + 30 and 9 * 8?": ["42", "72"],
    "请计算 17 * 23 等于多少？": ["391"],
}


@pytest.fixture(scope="module")
def model_url():
    if url := os.environ.get("TOOLCELL_TEST_MODEL_URL"):
        yield url
        return
    assert os.environ.get("RIGS"), "set RIGS to the folder of rigs, or TOOLCELL_TEST_MODEL_URL"
    port = free_port()
    folder = platformdirs.user_cache_path("toolcell-test") / "local-model"
    command = [Path(os.environ["RIGS"], "local-model/serve.sh"), folder, str(port)]

    def ready():
        assert rig.poll() is None, "the model server exited"
        try:
            return httpx2.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success
        except httpx2.TransportError:
            return False

    with subprocess.Popen(command, start_new_session=True) as rig:
        try:
            eventually(ready, timeout=900, interval=0.5)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            if rig.poll() is None:
                os.killpg(rig.pid, signal.SIGKILL)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("prompt", PROMPTS, ids=["single", "parallel", "chinese"])
async def test_the_model_answers_from_sandboxed_calls(api, stream, prompt, model_url, runtime):
    async with (
        runtime.async_client() as client,
        AsyncAgent(f"{api}:smol", base_url=model_url, stream=stream, client=client) as agent,
    ):
        *events, result = [event async for event in agent.stream(prompt)]
    calls = [event.call for event in events if isinstance(event, ToolFinished)]
    assert sorted(call.result["value"] for call in calls) == PROMPTS[prompt]
    assert len({call.sandbox_id for call in calls}) == len(calls)
    assert (result.completed, result.turns) == (True, 2)
    assert all(value in result.text for value in PROMPTS[prompt])


def test_ask_answers_and_trace_shows_model_then_tools_then_model(api, model_url, runtime):
    question = "What are 12 + 30 and 9 * 8?"
    done = runtime.cli("ask", "--model", f"{api}:smol", "--base-url", model_url, question)
    assert "42 and 72" in done.stdout, done.stderr
    words = runtime.cli("trace").stdout.split()
    steps = [word for word in words if word in ("invoke_agent", "chat", "execute_tool")]
    assert steps[-5:] == ["invoke_agent", "chat", "execute_tool", "execute_tool", "chat"]
