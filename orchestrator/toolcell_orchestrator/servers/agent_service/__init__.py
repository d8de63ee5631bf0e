"""The toolcell.v1.Agent gRPC service. See docs/guides/agent-service.md."""
