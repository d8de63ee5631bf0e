"""The agent loop, and the two classes that users run it with."""
