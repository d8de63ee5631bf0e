"""A private Docker engine that a test may stall, kill and restart. It also has gVisor.

It shares nothing with the machine's own engine: not its socket, state, containerd or networking.
Needs root, dockerd, containerd and runsc.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import docker
import psutil

from toolcell_runtime.images.docker_host import connect


class PrivateEngine:
    def __init__(self, folder):
        self.folder = folder
        self.host = f"unix://{folder}/docker.sock"
        self.env = {"DOCKER_HOST": self.host}
        self.process = None
        self._containerd = None

    def client(self):
        return docker.APIClient(self.host, version="1.41")

    def containers(self, label=None):
        """Leaves out those that Docker has removed but, after a restart, can go on listing."""

        def exists(container):
            with contextlib.suppress(docker.errors.NotFound):
                return container["Names"] or client.inspect_container(container["Id"])

        with self.client() as client:
            listed = client.containers(all=True, filters={"label": label} if label else None)
            return list(filter(exists, listed))

    def start(self):
        if not self._containerd:
            self._containerd = self._spawn("containerd", "--config", self._containerd_config())
        self.process = self._spawn("dockerd", "--config-file", self._docker_config())
        deadline = time.monotonic() + 90
        while True:
            with contextlib.suppress(OSError), self.client() as client:
                client.ping()
                return
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError((self.folder / "log").read_text()[-3000:])
            time.sleep(0.05)

    def kill(self):
        self.process.kill()
        self.process.wait()
        (self.folder / "docker.pid").unlink(missing_ok=True)

    def restart(self):
        self.kill()
        self.start()

    @contextlib.contextmanager
    def stalled(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def load(self, image):
        """Copy an image, by id or tag, from the machine's engine. It keeps its id and its tags."""
        with connect() as source, self.client() as target:
            for name in source.inspect_image(image)["RepoTags"] or [image]:
                list(target.load_image(source.get_image(name)))

    def close(self):
        if self.process and self.process.poll() is not None:
            with contextlib.suppress(RuntimeError):  # Only an engine can end what this one left.
                self.restart()
        for process in filter(None, (self.process, self._containerd)):
            process.terminate()
            try:
                process.wait(30)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
        # A dockerd that is killed part-way through a start forgets the shim that it asked for.
        for process in psutil.process_iter(["cmdline"]):
            if f"{self.folder}/containerd.sock" in (process.info["cmdline"] or ()):
                with contextlib.suppress(psutil.NoSuchProcess):
                    for each in [*process.children(recursive=True), process]:
                        each.kill()
        mounts = [part.mountpoint for part in psutil.disk_partitions(all=True)]
        for mount in sorted(mounts, reverse=True):
            if Path(mount).is_relative_to(self.folder):
                subprocess.run(["umount", "--lazy", mount], check=False)

    def _spawn(self, *command):
        with (self.folder / "log").open("ab") as log:
            # Without a bridge of its own, dockerd deletes docker0: keep it from seeing that one.
            isolated = ["unshare", "--net", *command]
            return subprocess.Popen(isolated, stdout=log, stderr=log, start_new_session=True)

    def _containerd_config(self):
        path = self.folder / "containerd.toml"
        path.write_text(
            f'version = 2\nroot = "{self.folder}/containerd"\nstate = "{self.folder}/state"\n'
            'disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]\n'
            f'[grpc]\naddress = "{self.folder}/containerd.sock"\n'
        )
        return path

    def _docker_config(self):
        path = self.folder / "daemon.json"
        runsc = {"path": shutil.which("runsc"), "runtimeArgs": ["--network=none", "--oci-seccomp"]}
        settings = {
            "hosts": [self.host],
            "data-root": f"{self.folder}/data",
            "exec-root": f"{self.folder}/run",
            "pidfile": f"{self.folder}/docker.pid",
            "containerd": f"{self.folder}/containerd.sock",
            "containerd-namespace": f"private{os.getpid()}",
            "bridge": "none",
            "iptables": False,
            "ip-forward": False,
            "ip-masq": False,
            "shutdown-timeout": 2,
            "runtimes": {"runsc": runsc},
        }
        path.write_text(json.dumps(settings))
        return path


@contextlib.contextmanager
def private_engine(*images):
    """Yields a running engine that holds these images. `engine.env` points a process at it."""
    for program in ("dockerd", "containerd", "runsc"):
        assert shutil.which(program), f"This test needs {program} (apt install docker.io runsc)."
    assert os.geteuid() == 0, "This test starts a Docker engine of its own, which needs root."
    # Short, since the paths of its sockets must fit in 108 bytes.
    folder = Path(tempfile.mkdtemp(prefix="engine", dir="/tmp"))
    engine = PrivateEngine(folder)
    try:
        engine.start()
        for image in images:
            engine.load(image)
        yield engine
    finally:
        engine.close()
        shutil.rmtree(folder, ignore_errors=True)
