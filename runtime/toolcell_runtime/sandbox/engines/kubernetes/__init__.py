"""The Kubernetes engine. Its modules need the package's `kubernetes` extra."""
