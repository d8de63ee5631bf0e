"""What `toolcell check` reports: poor descriptions, faulty handlers and breaking changes."""
