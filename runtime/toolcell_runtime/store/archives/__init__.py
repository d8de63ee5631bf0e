"""Moves old entries to signed files, and reads calls back from those."""
