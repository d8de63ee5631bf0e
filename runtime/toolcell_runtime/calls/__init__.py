"""The life of a call, from its request to its recorded outcome. Start reading at runner.py."""
