"""What runs inside every sandbox: the standard library only, on Python 3.9 or later."""
