"""The handler of every tool that `toolcell add mcp` imports: an MCP client inside the sandbox.

It uses only the standard library, so it works beside any version of any server's packages.
"""

from .handler import call, discover

__all__ = ["call", "discover"]
