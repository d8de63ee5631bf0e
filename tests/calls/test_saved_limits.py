"""The limits on saved files hold, though a caller's rows are seldom counted."""

import pytest

from toolcell_runtime.calls.config import WorkspacesConfig
from toolcell_runtime.calls.workspaces.saved_limits import SavedLimits
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.errors import RequestError
from toolcell_runtime.store.saved_files import EMPTY_ARCHIVE_BYTES, Usage

ADA, CONFIG = Caller("ada"), WorkspacesConfig(max_saved_per_caller=1000)


class Table:
    full = empty = scans = 0

    async def usage(self, caller):
        self.scans += 1
        return Usage(self.full, 0, 0, self.empty)

    async def delete_oldest_empty(self, caller, keep):
        self.empty = min(self.empty, keep)


async def test_a_caller_is_refused_exactly_at_the_limit_and_no_longer_once_it_has_room():
    limits = SavedLimits(table := Table())
    for _ in range(1000):
        await limits.require_room(ADA, CONFIG)
        table.full += 1
        limits.add(ADA, 2048)
    assert table.scans < 5
    with pytest.raises(RequestError, match="max_saved_per_caller"):
        await limits.require_room(ADA, CONFIG)
    table.full -= 1
    await limits.require_room(ADA, CONFIG)


async def test_empty_workspaces_pass_their_limit_by_a_hundredth_at_most():
    limits = SavedLimits(table := Table())
    for _ in range(2000):
        await limits.make_room_for_empty(ADA, CONFIG)
        table.empty += 1
        limits.add(ADA, EMPTY_ARCHIVE_BYTES)
        assert table.empty <= 1010
    assert table.empty >= 1000 and table.scans < 110
