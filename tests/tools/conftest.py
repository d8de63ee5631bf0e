"""One runtime that serves the whole toolkit, with the servers that it is granted."""

import os
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import pytest
import trustme

from tests.egress.built import built_and_serving
from tests.egress.servers import http_server, server_context
from tests.tools.mail import mail_server

CONFIG = """
[secrets]
api_key = {{ file = "api.key" }}
smtp_password = {{ env = "SMTP_PASSWORD" }}

[upstreams.shop]
url = "{api.url}/v1"
ca = "ca.pem"
headers = {{ X-Api-Key = "{{api_key}}" }}
methods = ["GET", "POST", "PUT", "DELETE"]

[grants.call_api]
upstreams = ["shop"]

[grants.read_file]
folders = {{ docs = "docs", public = "public" }}

[grants.list_files]
folders = {{ docs = "docs", public = "public" }}

[grants.query_database]
folders.shop = "shop"
environment = {{ DATABASE_URL = "sqlite:///data/shop/shop.db", MAX_ROWS = "200" }}

[grants.send_email]
hosts = ["localhost:{mail.port}"]
secrets = ["smtp_password"]
folders.public = "public"

[grants.send_email.environment]
SMTP_URL = "smtp://agent@localhost:{mail.port}"
SMTP_CA = "/data/public/ca.pem"
SENDER = "Shop <agent@shop.test>"
RECIPIENT_DOMAINS = "Shop.test, partner.test"
"""


def fill(folder):
    for name in ("docs/sub", "docs/many", "public", "shop"):
        (folder / name).mkdir(parents=True)
    docs = folder / "docs"
    (folder / "api.key").write_text("shop-api-key\n")
    (folder / "private.txt").write_text("private")
    (docs / "guide.md").write_text("é😀" * 10, encoding="utf-8-sig")
    (docs / "sub/Notes.MD").write_text("notes")
    (docs / "image.bin").write_bytes(b"\x89PNG\0")
    for number in range(1001):
        (docs / f"many/{number:04}").touch()
    for name, target in {
        "inside": "sub/Notes.MD",
        "up": "../private.txt",
        "passwd": "/etc/passwd",
        "root": "/",
        "loop": "loop",
    }.items():
        os.symlink(target, docs / name)
    with closing(sqlite3.connect(folder / "shop/shop.db")) as database:
        database.executescript("""
            PRAGMA journal_mode = WAL;
            CREATE TABLE items (id INTEGER, name TEXT, price REAL);
            INSERT INTO items VALUES (1, 'tea', 2.5), (9007199254740993, 'o''clock', NULL);
        """)


@pytest.fixture(scope="session")
def toolkit(tmp_path_factory):
    folder, ca = tmp_path_factory.mktemp("toolkit"), trustme.CA()
    fill(folder)
    for name in ("ca.pem", "public/ca.pem"):
        ca.cert_pem.write_to_path(folder / name)
    tls = server_context(ca, "127.0.0.1", "localhost")
    env = {"SMTP_PASSWORD": "smtp-password"}
    with (
        http_server(tls) as api,
        mail_server(tls_context=tls, require_starttls=True, auth_required=True) as mail,
        built_and_serving(folder, CONFIG.format(api=api, mail=mail), env) as rt,
    ):
        client = rt.client()
        yield SimpleNamespace(
            ca=ca, tls=tls, rt=rt, client=client, call=client.call, api=api, mail=mail
        )
