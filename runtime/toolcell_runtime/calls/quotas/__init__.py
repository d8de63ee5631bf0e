"""Counts what each caller, end user and role uses, and refuses what would pass a quota."""
