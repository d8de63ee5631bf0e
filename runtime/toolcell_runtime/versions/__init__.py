"""Which version of each tool is served, and what a change of version may not do."""
