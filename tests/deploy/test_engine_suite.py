"""The tests that every engine passes, on Kubernetes. In tests/sandbox they run on Docker."""

# ruff: noqa: F403

import dataclasses

import pytest
import pytest_asyncio

from tests.deploy.cluster import cluster
from tests.sandbox.rig import open_rig
from tests.sandbox.test_code import *
from tests.sandbox.test_containment import *
from tests.sandbox.test_endings import *
from tests.sandbox.test_files import *
from tests.sandbox.test_tunnels import *
from tests.sandbox.test_workspace import *
from toolcell_runtime.images.lock import read_lock

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.asyncio(loop_scope="module"),
    pytest.mark.timeout(900),
]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def rig(published, tmp_path_factory):
    (base,) = (
        built.image for built in read_lock(published.lock).images.values() if not built.source
    )
    with cluster([published.archive]) as node:
        home = tmp_path_factory.mktemp("home")
        settings = {"engine": "kubernetes", "kubernetes": {"kubeconfig": node.kubeconfig}}
        async with open_rig(home, "kubernetes", warm=2, **settings) as rig:
            rig.adapt = lambda program: dataclasses.replace(program, image=base, base_image=base)
            rig.pool.serve([rig.spec()])
            yield rig
