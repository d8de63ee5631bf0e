"""Talks to a model's API: encodes a history, sends it, and parses the reply."""
