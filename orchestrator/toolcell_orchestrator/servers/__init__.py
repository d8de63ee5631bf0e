"""Network servers that are themselves clients of the runtime: MCP and the Agent service."""
