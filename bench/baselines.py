"""What Toolcell is compared with: `docker run`, and other packages in a separate process."""

import io
import json
import shlex
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from bench.timing import ANSWER, CODE, check
from toolcell_runtime.images.docker_host import connect

ROOT = Path(__file__).parents[1]

# Toolcell's default limits, as a careful user would type them.
HARDENED = shlex.split(
    "--rm --network none --read-only --cap-drop ALL --security-opt no-new-privileges "
    "--user 65534:65534 --log-driver none --memory 512m --memory-swap 512m --cpus 1 "
    "--pids-limit 128 --tmpfs /tmp:size=256m"
)

# The same image, with what each peer needs to be at its fastest.
PEER_IMAGE = """
FROM {image}
USER root
RUN mkdir -p /sandbox/.sandbox-venv/bin
RUN ln -s "$(command -v python3)" /sandbox/.sandbox-venv/bin/python
RUN command -v python || ln -s "$(command -v python3)" /usr/local/bin/python
STOPSIGNAL SIGKILL
ENTRYPOINT []
CMD ["/bin/bash"]
"""


def docker_run(image, code=CODE, answer=ANSWER):
    command = ["docker", "run", *HARDENED, "--entrypoint", "python3", image, "-c", code]
    check(subprocess.check_output(command, text=True), answer)


@contextmanager
def peers(image):
    """Gives a function that runs a function of bench/peers.py there and returns its result."""
    environment, uv = ROOT / ".cache/peers", Path(sys.executable).with_name("uv")
    if not environment.exists():
        subprocess.check_call([uv, "venv", "-q", "--python", sys.executable, environment])
    install = [uv, "pip", "install", "-q", "--compile-bytecode", "--python", environment]
    subprocess.check_call([*install, "-r", ROOT / "bench/requirements.txt"])
    tag = f"toolcell-bench-peers:{image[-12:]}"
    with connect() as engine:
        recipe = io.BytesIO(PEER_IMAGE.format(image=image).encode())
        for step in engine.build(
            fileobj=recipe, tag=tag, rm=True, network_mode="none", decode=True
        ):
            assert "error" not in step, step
    command = [environment / "bin/python", "-m", "bench.peers", tag]
    with subprocess.Popen(
        command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as worker:

        def ask(*request):
            print(json.dumps(request), file=worker.stdin, flush=True)
            return json.loads(worker.stdout.readline())

        yield ask
