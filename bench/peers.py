"""Runs in the peers' environment: reads [function, arguments...] lines and prints each result."""

import asyncio
import contextlib
import functools
import json
import os
import sys
import tempfile

from bench import bare_loop
from bench.timing import CODE, check, saturate, timed

IMAGE = sys.argv[1]
loop = asyncio.new_event_loop()
cleanup = contextlib.ExitStack()


@functools.cache
def _executor():
    from autogen_ext.code_executors.docker import DockerCommandLineCodeExecutor

    folder = cleanup.enter_context(tempfile.TemporaryDirectory())
    executor = DockerCommandLineCodeExecutor(IMAGE, work_dir=folder)
    loop.run_until_complete(executor.start())
    cleanup.callback(lambda: loop.run_until_complete(executor.stop()))
    return executor


def autogen():
    from autogen_core import CancellationToken
    from autogen_core.code_executor import CodeBlock

    call = _executor().execute_code_blocks([CodeBlock(CODE, "python")], CancellationToken())
    return timed(lambda: check(loop.run_until_complete(call).output))


def llm_sandbox_fresh(callers, seconds):
    """With no pool, which sustains more than its pool does at one use for each container."""
    from llm_sandbox import SandboxSession

    def call(_):
        with SandboxSession(
            lang="python",
            image=IMAGE,
            keep_template=True,
            skip_environment_setup=True,
            runtime_configs={"network_mode": "none"},
        ) as session:
            check(session.run(CODE).stdout)

    return saturate(call, callers, seconds)


def llm_sandbox_reused(callers, seconds):
    from llm_sandbox import SandboxSession
    from llm_sandbox.pool import PoolConfig, create_pool_manager

    pool = create_pool_manager(
        backend="docker",
        lang="python",
        image=IMAGE,
        config=PoolConfig(min_pool_size=callers, max_pool_size=callers),
        keep_template=True,
        skip_environment_setup=True,
        runtime_configs={"network_mode": "none"},
    )

    def call(_):
        with SandboxSession(lang="python", pool=pool) as session:
            check(session.run(CODE).stdout)

    with contextlib.closing(pool):
        saturate(call, callers, 3)
        return saturate(call, callers, seconds)


async def calculate(expression: str) -> str:
    """Compute the value of a mathematical expression."""
    return "1"


@functools.cache
def _agent(name, url):
    from openai import AsyncOpenAI

    client = AsyncOpenAI(base_url=url, api_key="unused")
    if name == "bare":
        return lambda: bare_loop.run(client)
    if name == "openai-agents":
        import agents

        agents.set_tracing_disabled(True)
        model = agents.OpenAIChatCompletionsModel("scripted", client)
        agent = agents.Agent("bench", model=model, tools=[agents.function_tool(calculate)])

        async def run():
            return (await agents.Runner.run(agent, bare_loop.PROMPT, max_turns=1000)).final_output

        return run

    from pydantic_ai import Agent, UsageLimits
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel("scripted", provider=OpenAIProvider(openai_client=client))
    typed_agent = Agent(model, tools=[calculate])

    async def run_typed():
        limits = UsageLimits(request_limit=None)
        return (await typed_agent.run(bare_loop.PROMPT, usage_limits=limits)).output

    return run_typed


def agent_run(name, url, turns):
    run = _agent(name, url)
    return timed(lambda: check(loop.run_until_complete(run()), f"Did {turns}."))


if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr  # Some peers print.
    with cleanup:
        for line in sys.stdin:
            name, *arguments = json.loads(line)
            print(json.dumps(globals()[name](*arguments)), file=answers, flush=True)
    os._exit(0)  # AutoGen's exit hook recurses without end when the loop is collected.
