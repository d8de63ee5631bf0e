"""The blob store in an S3 bucket, on a SeaweedFS server that listens only on loopback."""

import json
import os
import subprocess
from contextlib import suppress

import pytest
from obstore.exceptions import BaseError
from obstore.store import S3Store

from tests.harness import eventually, free_port
from tests.installs import conda_programs
from tests.store.calls import Site
from tests.store.test_blobs import BIG, MIXED, call_with, erase, held, sent_to
from toolcell_runtime.app.store_checks import StoreChecks
from toolcell_runtime.core.caller import Caller
from toolcell_runtime.core.errors import RequestError
from toolcell_runtime.store.config import BucketConfig
from toolcell_runtime.store.drivers import driver_for
from toolcell_runtime.store.restore.backup import back_up

pytestmark = pytest.mark.integration

KEY, SECRET = "test-key", "test-secret"


def client(endpoint, prefix=None):
    return S3Store(
        "files",
        prefix=prefix,
        endpoint=endpoint,
        access_key_id=KEY,
        secret_access_key=SECRET,
        client_options={"allow_http": True},
        retry_config={"max_retries": 0},
    )


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    weed, folder = conda_programs("seaweedfs=4.18") / "weed", tmp_path_factory.mktemp("s3")
    credentials = [{"accessKey": KEY, "secretKey": SECRET}]
    admin = {"name": "test", "credentials": credentials, "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [admin]}))
    servers = ("master", "volume", "filer", "s3")
    ports = {f"{name}.port{kind}": free_port() for name in servers for kind in ("", ".grpc")}
    command = [
        *(weed, "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.peers=none"),
        *("-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=20"),
        *("-s3", "-s3.config=s3.json", "-s3.port.iceberg=0"),
        *(f"-{name}.localSocket={name}.sock" for name in ("filer", "s3")),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    url = f"http://127.0.0.1:{ports['s3.port']}"

    def takes_objects():  # SeaweedFS makes the bucket when an admin first writes to it.
        with suppress(BaseError, OSError):
            return client(url).put("ready", b"yes")

    with (folder / "log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        eventually(takes_objects, interval=0.5)
        yield url
    finally:
        server.kill()
        server.wait()


@pytest.fixture
def bucket(endpoint, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    return BucketConfig(bucket="files", prefix=f"/{os.urandom(4).hex()}/", endpoint=endpoint)


def bytes_in(bucket):
    objects = client(bucket.endpoint, bucket.prefix.strip("/")).list().collect()
    return sum(each["size"] for each in objects)


async def test_files_are_stored_once_in_the_bucket_verified_and_erased(site, bucket):
    async with site.open(s3=bucket) as store, site.open(s3=bucket) as other:
        calls = [await call_with(store, {"f": BIG}), await call_with(other, {"g": BIG})]
        assert await sent_to(other, calls[0]) == {"f": BIG}
        assert len(BIG) < bytes_in(bucket) < 1.01 * len(BIG) and held(site) == {}
        report = site.verify(outside=False, bucket=bucket)
        assert (report.problems, report.files) == ([], 2)
        assert "[store.s3]" in site.verify(outside=False).problems[0].reason
        for call_id in calls:
            await erase(store, site, call_id)
    assert bytes_in(bucket) == 0


async def test_files_from_before_the_bucket_stay_readable_and_erasable(site, bucket):
    async with site.open() as store:
        call_id = await call_with(store, MIXED)
    ids = list(held(site))
    async with site.open(s3=bucket) as store:
        assert await sent_to(store, call_id) == MIXED
        await erase(store, site, call_id)
    assert held(site, ids) == {}


async def test_a_backup_takes_the_files_out_of_the_bucket(sqlite_site, bucket, tmp_path):
    site, target = sqlite_site, tmp_path / "backup"
    async with site.open(s3=bucket) as store:
        await call_with(store, MIXED)
    back_up(driver_for(site.url), site.home / "keys", target, with_secrets=True, bucket=bucket)
    report = Site(target, f"sqlite:///{target}/toolcell.db").verify(outside=False)
    assert (report.problems, report.files) == ([], 4)


async def test_the_check_passes_and_leaves_nothing_unless_the_secret_is_wrong(
    sqlite_site, bucket, monkeypatch
):
    async with sqlite_site.open(s3=bucket) as store:
        await (right := StoreChecks(store, bucket)).refresh()
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a-wrong-secret")
        await (wrong := StoreChecks(store, bucket)).refresh()
    assert right.bucket_problem == "" and "403" in wrong.bucket_problem
    assert client(bucket.endpoint, bucket.prefix.strip("/")).list().collect() == []


async def test_wrong_credentials_refuse_files_and_the_log_says_why(
    sqlite_site, bucket, monkeypatch, caplog
):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a-wrong-secret")
    async with sqlite_site.open(s3=bucket) as store:
        with pytest.raises(RequestError, match="cannot be stored"):
            await call_with(store, MIXED)
        assert await call_with(store, {})
    assert "403" in caplog.text and "a-wrong-secret" not in caplog.text


async def test_erasing_a_person_deletes_their_objects_and_no_others(sqlite_site, bucket, endpoint):
    def objects():
        found = client(endpoint, bucket.prefix.strip("/")).list().collect()
        return {each["path"] for each in found}

    async with sqlite_site.open(s3=bucket) as store:
        await call_with(store, MIXED, Caller("ada", "Bo"))
        his = objects()
        await call_with(store, MIXED, Caller("ada", "Ana"))
        assert his and objects() > his
        await store.eraser.erase("ana", "root")
        assert objects() == his
