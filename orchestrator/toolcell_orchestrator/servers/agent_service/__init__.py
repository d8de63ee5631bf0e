"""The toolcell.v1.Agent gRPC service. See docs/agent-service.md."""
