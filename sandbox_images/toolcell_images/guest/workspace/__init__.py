"""The supervisor of a workspace. A sandbox imports this package only when it becomes one."""
