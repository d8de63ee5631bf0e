"""Runs real `toolcell serve` processes, for tests and benchmarks."""

import os
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path

import toolcell
from toolcell import configuration
from toolcell.locations import default_socket
from toolcell.v1 import status_pb2, status_pb2_grpc

TOOLCELL = str(Path(sys.executable).with_name("toolcell"))


def eventually(predicate, timeout=60, interval=0.05):
    """Poll until the predicate gives a true value, and return that."""
    deadline = time.monotonic() + timeout
    while not (value := predicate()):
        assert time.monotonic() < deadline, f"still {value!r} after {timeout} s"
        time.sleep(interval)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Site:
    """A state folder and a toolcell.toml, with or without a runtime serving them."""

    prepare = staticmethod(lambda site: None)
    """Called before each start. The tests set it, to start faster than a benchmark may."""

    def __init__(self, folder, config="", env=None, home=None):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.home = home or self.folder / "home"
        self.config = self.folder / "toolcell.toml"
        self.address = f"unix:{default_socket(self.home)}"
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("TOOLCELL", "OTEL"))}
        self.env = inherited | {"TOOLCELL_HOME": str(self.home)} | (env or {})
        self.command = TOOLCELL
        self.process = None
        self.instance_id = None
        self._clients = []
        configuration.trust(self.config, self.home)
        if config is not None:
            self.configure(config)

    def configure(self, text):
        """Replace toolcell.toml in one step, as an editor does."""
        draft = self.config.with_suffix(".draft")
        draft.write_text(text)
        draft.replace(self.config)

    def cli(self, *args, env=None, **kwargs):
        options = {"capture_output": True, "text": True, "timeout": 280, "cwd": self.folder}
        command = [self.command, *map(str, args)]
        return subprocess.run(command, env=self.env | (env or {}), **options | kwargs)

    def start(self):
        self.prepare(self)
        with (self.folder / "serve.log").open("ab") as log:
            self.process = subprocess.Popen(
                [self.command, "serve"],
                env=self.env,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
            )
        with self.process.stdout as announcement:
            assert announcement.readline(), f"the runtime did not start:\n{self.log()}"
        self.instance_id = self.status().instance_id

    def stop(self, how=signal.SIGINT):
        self.process.send_signal(how)
        try:
            return self.process.wait(90)
        finally:
            self.process.kill()
            while self._clients:
                self._clients.pop().close()

    def client(self, **credentials):
        self._clients.append(toolcell.Client(self.address, **credentials))
        return self._clients[-1]

    def async_client(self, **credentials):
        return toolcell.AsyncClient(self.address, **credentials)

    @property
    def operator_token(self):
        return (self.home / "operator.token").read_text().strip()

    def operator(self):
        return self.client(token=self.operator_token)

    def status(self):
        with toolcell.Client(self.address, token=self.operator_token) as operator:
            stub = operator.service(status_pb2_grpc.StatusStub)
            return stub.GetStatus(status_pb2.GetStatusRequest())

    def store(self):
        """The SQLite store, read-only, for what no RPC shows."""
        return closing(sqlite3.connect(f"file:{self.home}/toolcell.db?mode=ro", uri=True))

    def log(self):
        return (self.folder / "serve.log").read_text(errors="replace")

    def containers(self, instance_id=None, label=None):
        """The full ids of the containers, running or not, that the latest runtime started."""
        labels = filter(None, [f"toolcell.instance={instance_id or self.instance_id}", label])
        command = ["docker", "ps", "--all", "--quiet", "--no-trunc"]
        command += [f"--filter=label={each}" for each in labels]
        return subprocess.check_output(command, env=self.env, text=True).split()


@contextmanager
def serving(folder, config="", env=None, home=None):
    """A runtime that serves until the block ends. config=None keeps the folder's toolcell.toml."""
    site = Site(folder, config, env, home)
    try:
        site.start()
        yield site
    finally:
        if site.process:
            site.stop()
