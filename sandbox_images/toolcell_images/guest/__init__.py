"""What runs inside every sandbox: it needs only the standard library of Python 3.9 or later.

Every container pays for every import here, so the C modules are used where their Python wrappers
would bring in `re`, `enum` or `typing`. Only `hints` and the modules that serve it (`classes`,
`scalars` and `returns`) import freely: they load only for a handler whose annotations need them.
"""
