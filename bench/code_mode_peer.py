"""Runs in the peer's own environment: for each line of stdin, does the job and prints its time."""

import asyncio
import sys

from openai import AsyncOpenAI
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai_harness import CodeMode

from bench.timing import check, timed
from tests.orchestrator.join.records import records

url, question, answer = sys.argv[1:]
provider = OpenAIProvider(openai_client=AsyncOpenAI(base_url=url, api_key="unused"))
agent = Agent(
    OpenAIChatModel("scripted", provider=provider),
    tools=[records.list_orders, records.get_customer],
    capabilities=[CodeMode(max_tool_calls=1000)],
)
with asyncio.Runner() as runner:
    for _ in sys.stdin:
        print(timed(lambda: check(runner.run(agent.run(question)).output, answer)), flush=True)
