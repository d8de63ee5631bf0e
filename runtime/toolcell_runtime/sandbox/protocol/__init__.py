"""Speaks to a sandbox's supervisor over its one channel, on any engine."""
