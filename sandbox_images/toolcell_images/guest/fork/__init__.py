"""The fork engine's helper: a long-lived container in which each sandbox is a forked process.

    runtime == attach stream == carrier -- one socket each -- sandboxes
                                   |                              ^
                                   +-- requests --> templates ----+ fork

The `carrier` has no privileges, and is the only process here that handles the bytes of calls. The
privileged part is `template`, `jail`, `cgroups` and `kernel`. `preload` is what a template imports
ahead of its sandboxes, and `messages` is the wire format.
"""
