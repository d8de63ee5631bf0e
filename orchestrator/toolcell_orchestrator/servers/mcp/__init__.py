"""The runtime's tools over the Model Context Protocol. See docs/guides/mcp.md."""
