"""Reaches the other replicas that share the store."""
