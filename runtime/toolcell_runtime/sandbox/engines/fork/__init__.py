"""The fork engine: sandboxes as forked processes in long-lived helper containers.

This is the runtime's half. The half inside a helper is the guest's `fork` package.
"""
