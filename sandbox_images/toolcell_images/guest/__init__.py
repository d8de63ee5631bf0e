"""The guest: the code that runs inside every sandbox, on the standard library of Python 3.11+.

`boot` starts the `supervisor` as PID 1, which exchanges `frames` with the runtime over the
`channel` and forks a `worker`. The worker runs the tool through `handlers`, converting its
`arguments` and `results`.

Each import slows every container's start, so C modules are used where their Python wrappers would
import `re`, `enum` or `typing`. Only `hints`, `classes`, `scalars` and `returns` import freely:
they load only for a handler whose annotations need them.
"""
