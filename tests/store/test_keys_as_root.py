"""Keys that root rotates stay readable by the user that the runtime runs as."""

import os
import stat

import pytest

from toolcell_runtime.store import keys

pytestmark = pytest.mark.root


@pytest.mark.parametrize("access", [(4321, 4321, 0o600), (0, 4321, 0o640), (0, 0, 0o600)])
def test_rotating_keeps_who_may_read(access, tmp_path):
    user, group, mode = access
    keys.make_missing(tmp_path)
    for path in tmp_path.iterdir():
        os.chown(path, user, group)
        path.chmod(mode)
    keys.rotate_body_key(tmp_path)
    keys.rotate_signing_key(tmp_path)
    found = [path.stat() for path in tmp_path.iterdir()]
    assert [(f.st_uid, f.st_gid, stat.S_IMODE(f.st_mode)) for f in found] == [access] * 3


def test_new_keys_belong_to_the_folders_owner(tmp_path):
    os.chown(tmp_path, 4321, 4321)
    keys.make_missing(tmp_path)
    assert {path.stat().st_uid for path in tmp_path.iterdir()} == {4321}
