"""The Docker engine. Docker's types stay inside this package."""
