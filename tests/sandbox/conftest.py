import os
from contextlib import AsyncExitStack
from unittest import mock

import pytest
import pytest_asyncio

from tests.engines import private_engine
from tests.sandbox.rig import built_in, open_rig

# gVisor is installed in the private engine only.
CONTAINER_RUNTIMES = ["runc", pytest.param("gvisor", marks=pytest.mark.root)]
RUNTIMES = [*CONTAINER_RUNTIMES, "fork"]
SETTINGS = {"runc": {}, "fork": {"engine": "fork"}, "gvisor": {"runtime": "runsc"}}


@pytest.fixture(scope="session")
def engine():
    built_in("run_shell")  # Resolved while the machine's own engine is the one in view.
    with private_engine(built_in("run_python").image) as engine:
        yield engine


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=RUNTIMES)
async def rig(request, tmp_path_factory):
    gvisor = request.param == "gvisor"
    environment = request.getfixturevalue("engine").env if gvisor else {}
    async with AsyncExitStack() as stack:
        with mock.patch.dict(os.environ, environment):
            home = tmp_path_factory.mktemp("home")
            opening = open_rig(home, request.param, warm=1, **SETTINGS[request.param])
            rig = await stack.enter_async_context(opening)
        rig.home = home
        rig.pool.serve([rig.spec()])
        yield rig
