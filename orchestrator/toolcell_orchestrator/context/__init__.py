"""A conversation's history: how it is stored, and how it is kept within the context window."""
