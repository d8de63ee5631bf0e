"""The transports, which turn requests into calls, and the authentication that they share."""
