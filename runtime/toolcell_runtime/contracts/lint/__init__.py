"""What `toolcell check` reports: poor descriptions, unfit handlers and breaking changes."""
