"""Gathers all that a store could still tell: its raw files, and all that its keys can decrypt."""

import base64
from contextlib import closing

from toolcell.v1.record_pb2 import Entry
from toolcell_runtime.store import keys, people, sealed
from toolcell_runtime.store.blobs.placement import open_backend
from toolcell_runtime.store.drivers import driver_for

_KEY_HEADER_BYTES = 25


def raw(*folders):
    files = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return b"\n".join(path.read_bytes() for path in files)


def postgres_files(server, url):
    """The database's own files, once PostgreSQL has written them. Its log is not among them."""
    with closing(driver_for(url).connect()) as db:
        db.run("VACUUM FULL pg_statistic")
        db.run("CHECKPOINT")
        oid = db.value("SELECT oid FROM pg_database WHERE datname = current_database()")
    return server.folder / "data" / "base" / str(oid)


def decrypted(url, keys_folder, homes):
    """Each encrypted value in the store and the journals, with what it says."""
    driver, body_keys, found = driver_for(url), keys.BodyKeys(keys_folder), {}

    def add(data, context):
        found[data[_KEY_HEADER_BYTES:][:28]] = body_keys.open(data, context)

    with closing(driver.connect()) as db:
        sql = "SELECT e.data, b.data FROM bodies b JOIN entries e ON id = entry"
        for entry, data in db.all(sql):
            add(data, Entry.FromString(entry).commitment)
        for (data,) in db.all("SELECT data FROM spans"):
            add(data, b"span")
        for key, position, data in db.all("SELECT * FROM conversation_entries"):
            add(data, key + position.to_bytes(8))
        for saved_id, data in db.all("SELECT id, data FROM saved_files"):
            add(data, f"saved files {saved_id}".encode())
        with closing(open_backend(driver, db.value("SELECT id FROM store"), None)) as backend:
            ids = [chunk_id for (chunk_id,) in db.all("SELECT id FROM chunks")]
            for chunk_id, data in backend.read(ids).items():
                add(data, f"chunk {chunk_id}".encode())
        pseudonyms = [each for (each,) in db.all("SELECT pseudonym FROM people")]
        found |= {each.key: each.name.encode() for each in people.load(db, pseudonyms).values()}
        entries = [Entry.FromString(data) for (data,) in db.all("SELECT data FROM entries")]
        sealed.reveal(db, entries)
        found[None] = b"\n".join(entry.SerializeToString() for entry in entries)
    for path in (path for home in homes for path in home.glob("journal/*/*.calls")):
        for line in path.read_bytes().split():
            if not line.startswith(b"#"):
                found[line[40:80]] = body_keys.open(base64.b64decode(line), b"journal")
    return found


def says(mark, text):
    return mark.lower().encode() in text.lower()


def secrets_about(mark, found):
    """The keys and the ciphertexts that reveal the mark. None of them may outlast an erasure."""
    return {secret for secret, text in found.items() if secret and says(mark, text)}
