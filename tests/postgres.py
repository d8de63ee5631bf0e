"""A private PostgreSQL server for tests, from the system's packages."""

import glob
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psycopg

# The server refuses to run as root.
_ACCOUNT = "postgres" if os.getuid() == 0 else None


def program(name: str) -> str:
    debian = sorted(glob.glob(f"/usr/lib/postgresql/*/bin/{name}"))
    if not (path := debian[-1] if debian else shutil.which(name)):
        raise RuntimeError(f"{name} is missing. Install PostgreSQL: apt-get install postgresql")
    return path


class Postgres:
    user = "toolcell"

    def __init__(self, folder: Path, host: str):
        self.folder = folder
        self.host = host
        self.password = secrets.token_hex(12)
        with socket.create_server((host, 0)) as probe:
            self.port = probe.getsockname()[1]

    def url(self, database: str = "postgres") -> str:
        return f"postgresql://{self.user}:{self.password}@{self.host}:{self.port}/{database}"

    def execute(self, sql: str, database: str = "postgres") -> list[tuple]:
        with psycopg.connect(self.url(database), autocommit=True) as connection:
            cursor = connection.execute(sql)
            return cursor.fetchall() if cursor.description else []

    def create_database(self, name: str = "") -> str:
        """Returns the new database's URL."""
        name = name or f"test_{secrets.token_hex(6)}"
        self.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def start(self) -> None:
        options = f"-h {self.host} -p {self.port} -k {self.folder} -F -c shared_buffers=32MB"
        self._run("pg_ctl", "start", "-w", "-D", "data", "-l", "log", "-o", options)

    def stop(self, mode: str = "fast") -> None:
        """The mode "immediate" is a crash."""
        self._run("pg_ctl", "stop", "-w", "-D", "data", "-m", mode)

    def promote(self) -> None:
        self._run("pg_ctl", "promote", "-w", "-D", "data")

    def configure(self, **settings: str) -> None:
        """Changes the settings of the running server, and of the sessions that it has."""
        with psycopg.connect(self.url(), autocommit=True) as connection:
            for name, value in settings.items():
                connection.execute(f"ALTER SYSTEM SET {name} = '{value}'")
            connection.execute("SELECT pg_reload_conf()")
            for name, value in settings.items():
                while connection.execute(f"SHOW {name}").fetchone() != (value,):
                    time.sleep(0.01)

    def _create(self) -> None:
        (self.folder / "password").write_text(self.password)
        if _ACCOUNT:
            shutil.chown(self.folder, _ACCOUNT)
            shutil.chown(self.folder / "password", _ACCOUNT)
        options = ["--auth=scram-sha-256", "--pwfile=password", "--encoding=UTF8", "--locale=C"]
        self._run("initdb", "--no-sync", "-D", "data", "-U", self.user, *options)
        with (self.folder / "data/pg_hba.conf").open("a") as rules:
            rules.write("host all all all scram-sha-256\n")

    def _copy(self, primary: "Postgres") -> None:
        self.password = primary.password
        if _ACCOUNT:
            shutil.chown(self.folder, _ACCOUNT)
        options = ["--no-sync", "--checkpoint=fast", "--write-recovery-conf", "--no-manifest"]
        self._run("pg_basebackup", "-D", "data", "-d", primary.url(), *options)

    def _run(self, name: str, *arguments: str) -> None:
        # Not subprocess's `user`, which forks in a way that a busy gRPC client does not survive.
        switch = ["setpriv", f"--reuid={_ACCOUNT}", f"--regid={_ACCOUNT}", "--clear-groups"]
        command = [*switch * bool(_ACCOUNT), program(name), *arguments]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True)
        if done.returncode:
            log = self.folder / "log"
            raise RuntimeError(f"{name}: {done.stderr}{log.read_text() if log.exists() else ''}")


@contextmanager
def postgres(host: str = "127.0.0.1", standby_of: Postgres | None = None) -> Iterator[Postgres]:
    """A running server on a free port of `host`. Its one user is a superuser with a password."""
    with tempfile.TemporaryDirectory(prefix="toolcell-pg-", dir="/tmp") as folder:
        server = Postgres(Path(folder), host)
        if standby_of:
            server._copy(standby_of)
        else:
            server._create()
        server.start()
        try:
            yield server
        finally:
            if (server.folder / "data/postmaster.pid").exists():
                server.stop("immediate")
