"""The rig's one-node cluster, which lives in a network namespace of its own."""

import json
import os
import shutil
import signal
import subprocess
import tarfile
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import platformdirs

from tests.harness import eventually, free_port

NODE = "10.99.0.1"


@contextmanager
def _background(command):
    with subprocess.Popen(command, start_new_session=True) as process:
        try:
            yield
        finally:
            os.killpg(process.pid, signal.SIGKILL)


class Cluster:
    def __init__(self, folder, stack):
        self.folder = folder
        self._stack = stack
        self._sockets = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        # The API server, for programs outside the namespace.
        self.kubeconfig = self._sockets / "kubeconfig"
        port = self.bring_out("127.0.0.1:6443")
        text = (folder / "state/kubeconfig").read_text()
        self.kubeconfig.write_text(text.replace(":6443", f":{port}"))

    def run(self, *command, input=None, check=True):
        """Runs a command on the node's network."""
        done = subprocess.run(
            [self.folder / "in", *map(str, command)], input=input, capture_output=True, text=True
        )
        assert not (check and done.returncode), done.stdout + done.stderr
        return done.stdout

    def kubectl(self, *arguments, **options):
        return self.run("kubectl", *arguments, **options)

    def apply(self, *objects):
        self.kubectl("apply", "-f-", input="\n".join(map(json.dumps, objects)))

    def pods(self, selector):
        return json.loads(self.kubectl("get", "pods", "-A", "-l", selector, "-ojson"))["items"]

    def node_logs(self):
        """All that the node has kept of what containers wrote."""
        return b"".join(path.read_bytes() for path in self.folder.glob("state/log/pods/*/*/*.log"))

    def cutting_off(self, selector):
        """Drops the node's packets to these pods, late, as a slow network plugin would."""
        watch = f"kubectl get pods -A --watch -l {selector} -o custom-columns=:.status.podIP"
        saved = f"{self._sockets}/$ip"
        drop = (
            f"[ -e {saved} ] || {{ ip route show $ip >{saved}; ip route replace blackhole $ip; }}"
        )
        drop = f"case $ip in 10.*) {drop};; esac"
        return _background(
            [self.folder / "in", "sh", "-c", f"{watch} | while read ip; do {drop}; done"]
        )

    def reconnect(self, ip):
        """Undoes `cutting_off` for one pod."""
        self.run("ip", "route", "replace", *(self._sockets / ip).read_text().split())

    def bring_out(self, address, host="127.0.0.1", port=None):
        """Returns a port on this machine's loopback that leads to an address in the cluster."""
        port = port or free_port()
        self._bridge(f"TCP-LISTEN:{port},bind={host}", f"TCP:{address}", inward=True)
        return port

    def bring_in(self, port):
        """Makes a port on this machine's loopback one of the node's too."""
        self._bridge(f"TCP-LISTEN:{port},bind={NODE}", f"TCP:127.0.0.1:{port}", inward=False)

    def _bridge(self, listen, connect, *, inward):
        path = self._sockets / os.urandom(4).hex()
        self.socat(f"UNIX-LISTEN:{path},fork,backlog=128", f"{connect},nodelay", inside=inward)
        eventually(path.exists)
        self.socat(f"{listen},fork,nodelay,backlog=128", f"UNIX:{path}", inside=not inward)

    def socat(self, listen, connect, *, inside):
        log = self._sockets / f"{os.urandom(4).hex()}.log"
        command = ["socat", "-d", "-d", "-b262144", f"-lf{log}", listen, connect]
        self._stack.enter_context(_background([self.folder / "in"] * inside + command))
        eventually(lambda: log.exists() and "listening on" in log.read_text())


@contextmanager
def cluster(archives, *, networked=False):
    """A running cluster whose node has the images in these `docker save` archives."""
    scripts = Path(os.environ["RIGS"], "kubernetes").resolve()
    # Kept between runs, since the rig installs Kubernetes there.
    folder = Path(os.environ.get("RIG_DIR") or platformdirs.user_cache_path("toolcell") / "rig")
    (folder / "images").mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        for archive in archives:
            link = folder / "images" / f"toolcell-{archive.name}"
            shutil.copy(archive, link)
            stack.callback(link.unlink)
        # The rig makes an image of this, which these tests have no use for.
        tarfile.open(folder / "empty.tar", "w").close()
        env = os.environ | {"BASE": str(folder / "empty.tar"), "NETWORKED": "1" * networked}
        assert not (folder / "state").exists(), f"a cluster is up: {scripts}/down.sh {folder}"
        stack.callback(subprocess.run, [scripts / "down.sh", folder], check=True)
        subprocess.run([scripts / "up.sh", folder], env=env, check=True)
        yield Cluster(folder, stack)
