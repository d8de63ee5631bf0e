"""What starts containers. To add an engine:

1. Implement `Engine` and `Container` (engine.py) in a new package here.
2. Add its name to `SandboxConfig.engine`, its row to `_CAPABILITIES` beside it, and a case to
   `open_engine` (selection.py).
3. Run the containment tests on it: add it to the `rig` fixture in tests/sandbox/conftest.py, or
   import them as tests/deploy/test_engine_suite.py does for Kubernetes.
"""
