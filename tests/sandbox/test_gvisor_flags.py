import pytest

from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.sandbox.engines.docker.hardening import examine


def info(*flags):
    return {
        **dict.fromkeys(["MemoryLimit", "SwapLimit", "CpuCfsQuota", "PidsLimit"], True),
        "OSType": "linux",
        "Architecture": "x86_64",
        "MemTotal": 2**30,
        "SecurityOptions": ["name=seccomp,profile=default"],
        "Runtimes": {"runsc": {"path": "/usr/bin/runsc", "runtimeArgs": list(flags)}},
    }


@pytest.mark.parametrize("flags", [(), ("--network=none",), ("--oci-seccomp=false",)])
def test_a_gvisor_that_would_ignore_the_allowlist_is_refused(flags):
    with pytest.raises(SetupError, match='Add "--oci-seccomp"'):
        examine(info(*flags), "runsc")
    assert examine(info("--network=none", "--oci-seccomp"), "runsc").gvisor
