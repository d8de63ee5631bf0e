"""What auditors get from the ledger: records, signed checkpoints and exports."""
