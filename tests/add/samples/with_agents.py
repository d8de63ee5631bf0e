# /// script
# dependencies = ["openai-agents==0.30.0"]
# ///
from agents import Agent, RunContextWrapper, function_tool


@function_tool(name_override="agents_greet")
async def greet(ctx: RunContextWrapper[None], name: str, times: int = 1) -> str:
    """Greets a person.

    Args:
        name: Their first name.
    """
    return f"Hello, {name}!" * times


@function_tool(needs_approval=True)
def agents_refund(order: int) -> str:
    """Refunds an order."""
    return "done"


@function_tool(is_enabled=lambda context, agent: False)
def agents_hidden() -> str:
    return "hidden"


agent = Agent(name="demo", tools=[greet, agents_refund])
