"""The operator's CEL rules: checks them against the contracts, and evaluates them."""
