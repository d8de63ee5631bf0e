"""The runtime: contracts, policy, sandboxes, egress and the ledger, behind gRPC."""
