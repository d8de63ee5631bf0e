"""The open database: its writer and readers, and this instance's hash chain, lease and keys."""
