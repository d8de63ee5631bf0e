"""Checks JSON against a message type and its protovalidate rules, and redacts what is sensitive."""
