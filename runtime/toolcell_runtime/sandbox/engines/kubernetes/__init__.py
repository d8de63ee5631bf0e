"""The Kubernetes engine. Only `config` may be imported without the `kubernetes` extra."""
