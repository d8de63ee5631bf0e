"""Issues and revokes tokens in the store, and warns before credentials expire."""
