"""Puts a runtime together from its configuration, reloads it and stops it."""
