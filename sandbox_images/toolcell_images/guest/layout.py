"""Where things are in a sandbox. All that is writable shares one mount, and so one limit."""

SCRATCH = "/tmp"
WORK = "/tmp/work"
PRIVATE = "/tmp/.toolcell"
CODE = "/tmp/.toolcell/tool"
PACKAGES = "/tmp/.local"  # Where pip installs.
OUTPUT = "/tmp/output"
DATA = "/data"
