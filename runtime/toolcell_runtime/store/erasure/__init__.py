"""Erases what the store holds about one person."""
