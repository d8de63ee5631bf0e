"""The gRPC transport: one module for each service, but for ToolRuntime, which HTTP shares.

To add an RPC, declare it in the service's .proto with its `rights` option, run `make stubs`, and
give the service's class a method of the same name. A new service is listed in app/listening.py.
"""
