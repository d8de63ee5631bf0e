"""Offers a caller's tools to agent frameworks. See docs/guides/frameworks.md.

`toolbox` is for hand-written loops. Each other public module is built on it, and imports the
framework that it is named for.
"""
