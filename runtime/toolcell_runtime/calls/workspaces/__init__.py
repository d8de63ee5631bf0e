"""Workspaces: sandboxes that one owner keeps for several calls, and their saved files."""
