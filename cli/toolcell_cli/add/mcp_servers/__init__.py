"""The parts of `toolcell add mcp`."""
