"""The gRPC transport: one module for each service."""
