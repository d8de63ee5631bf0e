"""Reads .proto files: finds them, compiles them, and gives their comments and options."""
