# /// script
# dependencies = ["langchain-core==1.9.8"]
# ///
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, tool
from pydantic import BaseModel, Field, model_validator


class Span(BaseModel):
    low: int = Field(description="The start.")
    high: int = 10

    @model_validator(mode="after")
    def is_ordered(self):
        if self.low > self.high:
            raise ValueError("low is above high")
        return self


@tool("chain_width", args_schema=Span)
def width(low, high):
    """Measures a span of numbers."""
    return high - low


@tool(response_format="content_and_artifact")
async def chain_shout(text: str, config: RunnableConfig) -> tuple[str, object]:
    """Writes a text in capitals.

    Args:
        text: What to say.
    """
    return text.upper(), object()


class Reverse(BaseTool):
    name: str = "chain_reverse"
    description: str = "Writes a text backwards."

    def _run(self, text: str, run_manager=None) -> str:
        return text[::-1]


reverse = Reverse()


def not_a_tool():
    pass
