# /// script
# dependencies = ["fastmcp==4.2.12"]
# ///
from fastmcp import Context, FastMCP
from mcp.server.mcpserver import MCPServer

server, official = FastMCP("demo"), MCPServer("official")


@server.tool(name="fast_add", annotations={"readOnlyHint": True})
async def add(a: int, ctx: Context, b: int = 2) -> int:
    """Adds two whole numbers."""
    await ctx.info("adding")
    return a + b


@official.tool(description="Repeats a text twice.")
def official_twice(text: str) -> str:
    return text * 2


@server.resource("config://name")
def not_a_tool() -> str:
    return "demo"


if __name__ == "__main__":
    server.run()
