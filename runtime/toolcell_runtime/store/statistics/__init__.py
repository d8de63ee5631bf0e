"""Totals of each tool's calls over time, for charts."""
