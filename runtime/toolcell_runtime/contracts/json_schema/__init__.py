"""Describes message types to models, as JSON Schema in each provider's dialect."""
