import os
import shutil
import subprocess

import pytest
import trustme

import toolcell
from tests.deploy.conftest import DEPLOY
from tests.harness import eventually, free_port

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(1800)]


def test_the_compose_file_serves_a_call(release, tmp_path):
    folder = shutil.copytree(DEPLOY / "compose", tmp_path / "compose")
    (folder / "tls").mkdir(exist_ok=True)
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1", "runtime")
    issued.private_key_pem.write_to_path(folder / "tls/key.pem")
    issued.cert_chain_pems[0].write_to_path(folder / "tls/cert.pem")
    authority.cert_pem.write_to_path(folder / "tls/ca.pem")
    address = f"127.0.0.1:{free_port()}"
    env = os.environ | {
        "COMPOSE_PROJECT_NAME": f"toolcell-{release}",
        "TOOLCELL_TAG": release,
        "TOOLCELL_UID": "10001",
        "DOCKER_GID": str(os.stat("/var/run/docker.sock").st_gid),
        "TOOLCELL_PUBLISH": address,
    }
    program = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]

    def compose(*arguments):
        command = [*program, *arguments]
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    try:
        compose("up", "--detach")
        eventually(lambda: "7443" in compose("logs", "runtime"), timeout=120, interval=1)
        token = compose("exec", "-T", "runtime", "toolcell", "tokens", "create", "app")
        with toolcell.Client(address, token=token, ca=folder / "tls/ca.pem") as client:
            call = client.call("run_python", {"code": "print(6 * 7)"})
        assert call.stdout == b"42\n"
    finally:
        print(compose("logs"))
        compose("down", "--volumes")
