"""What runs inside every sandbox: the standard library only, on Python 3.9 or later.

Every container pays for every import here, so the C modules are used where their Python wrappers
would bring in `re`, `enum` or `typing`.
"""
