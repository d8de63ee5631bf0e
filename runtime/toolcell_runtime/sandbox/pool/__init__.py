"""Keeps sandboxes warm, and hands each out once."""
