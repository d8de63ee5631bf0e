"""The HTTP transport: the ToolRuntime service as JSON and server-sent events.

Nothing here is written for one RPC. routes.py gives each RPC a method and a path, and mapping.py
derives its JSON form from the descriptors. The OpenAPI document is built from those two.
"""
