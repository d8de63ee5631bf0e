"""What starts containers. To add an engine:

1. Implement `Engine` and `Container` (engine.py) in a new package here.
2. Add its name to `SandboxConfig.engine`, and a case to `open_engine` (selection.py).
3. Review the two tests of `engine == "docker"`: app/reloading.py checks granted folders on this
   host only for Docker, and app/doctor.py has probes that only Docker passes.
4. Run the containment tests on it, as tests/deploy/test_engine_suite.py does for Kubernetes.
"""
