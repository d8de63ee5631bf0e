"""The systemd unit. The tests play systemd's part, so they need no running systemd."""

import os
import re
import signal
import site
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

import toolcell
from tests.deploy.conftest import DEPLOY
from tests.harness import TOOLCELL, eventually
from toolcell_runtime.app import systemd

UNIT = DEPLOY / "systemd/toolcell.service"
INSTALLED = "/opt/toolcell/bin/toolcell"
NOBODY = 65534


def values(key):
    return re.findall(f"^{key}=(.*)$", UNIT.read_text(), re.MULTILINE)


@pytest.mark.slow
def test_systemd_accepts_the_unit_and_rates_it_well(tmp_path):
    (unit := tmp_path / UNIT.name).write_text(UNIT.read_text().replace(INSTALLED, TOOLCELL))
    verified = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    # It only warns of a setting that it does not know.
    assert verified.returncode == 0 and UNIT.name not in verified.stderr, verified.stderr
    rating = ["systemd-analyze", "security", "--offline=true", "--threshold=25", unit]
    subprocess.run(rating, check=True)


def test_an_abstract_socket_is_notified_and_a_missing_one_is_only_logged(monkeypatch, caplog):
    name = f"toolcell-test-{os.getpid()}"
    monkeypatch.setenv("NOTIFY_SOCKET", f"@{name}")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notices:
        notices.bind(f"\0{name}")
        systemd.notify("READY=1")
        assert notices.recv(100) == b"READY=1"
    systemd.notify("READY=1")
    assert "Cannot notify systemd" in caplog.text


@contextmanager
def service(root, program, prefix=(), user=-1):
    """Runs the unit's command in the unit's environment, with its folders under `root`."""
    env = dict(each.replace("=/", f"={root}/").split("=") for each in values("Environment"))
    for folder in (env["TOOLCELL_HOME"], env["XDG_CACHE_HOME"]):
        os.makedirs(folder)
        os.chown(folder, user, -1)
    (config := Path(env["TOOLCELL_CONFIG"])).parent.mkdir(parents=True)
    config.write_text("[sandbox]\nwarm = 1\n")
    env |= {name: os.environ[name] for name in ("PATH", "DOCKER_HOST") if name in os.environ}
    command = values("ExecStart")[0].replace(INSTALLED, str(program)).split()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notices:
        notices.bind(env.setdefault("NOTIFY_SOCKET", f"{root}/notify"))
        os.chown(env["NOTIFY_SOCKET"], user, -1)
        notices.settimeout(200)
        with subprocess.Popen([*prefix, *command], env=env, cwd=env["TOOLCELL_HOME"]) as process:
            try:
                yield process, notices, env
            finally:
                process.terminate()


def start_reload_and_stop(process, notices, env):
    assert notices.recv(100) == b"READY=1"
    with toolcell.Client(f"unix:{env['TOOLCELL_HOME']}/run/runtime.sock") as client:
        assert client.call("calculate", {"expression": "6*7"}).outcome == "OK"

        rule = '[[rules]]\nname = "no"\ntools = ["calculate"]\neffect = "deny"\n'
        with open(env["TOOLCELL_CONFIG"], "a") as config:
            config.write(rule)
        subprocess.run(values("ExecReload")[0].replace("$MAINPID", str(process.pid)).split())
        eventually(lambda: client.call("calculate", {"expression": "1"}).outcome == "DENIED")

        code = "import time; print('running', flush=True); time.sleep(1)"
        for event in client.stream("run_python", {"code": code}):
            if b"running" in getattr(event, "data", b""):
                process.send_signal(signal.SIGTERM)
                assert notices.recv(100) == b"STOPPING=1"
        assert event.outcome == "OK"
    assert process.wait(int(values("TimeoutStopSec")[0])) == 0


@pytest.mark.command
def test_the_units_command_says_when_it_is_ready_reloads_and_lets_calls_finish():
    with tempfile.TemporaryDirectory(dir="/tmp") as root, service(root, TOOLCELL) as running:
        start_reload_and_stop(*running)


@pytest.mark.integration
@pytest.mark.root
def test_it_does_so_unprivileged_and_within_the_units_system_calls():
    with tempfile.TemporaryDirectory(dir="/tmp") as root:
        os.chmod(root, 0o755)
        # The system's Python, since the one that runs the tests may be in root's home.
        subprocess.run(["/usr/bin/python3", "-m", "venv", "--without-pip", f"{root}/v"], check=True)
        [packages] = Path(root).glob("v/lib/*/site-packages")
        added = f"import site; site.addsitedir({site.getsitepackages()[0]!r})\n"
        (packages / "checkout.pth").write_text(added)
        (trace := Path(root, "trace")).touch()
        os.chown(trace, NOBODY, -1)
        prefix = [
            *("setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--no-new-privs"),
            *("--bounding-set=-all", f"--groups={values('SupplementaryGroups')[0]}"),
            *("strace", "--daemonize", "--follow-forks", "--summary-only", f"--output={trace}"),
        ]
        with service(root, f"{root}/v/bin/python -m toolcell_cli", prefix, NOBODY) as running:
            start_reload_and_stop(*running)
        rows = eventually(lambda: "total" in trace.read_text() and trace.read_text().splitlines())
    used = {row.split()[-1] for row in rows[2:-2]}
    assert "sendto" in used and used <= system_calls(*values("SystemCallFilter"))


def system_calls(group):
    listed = subprocess.check_output(["systemd-analyze", "syscall-filter", group], text=True)
    names = re.findall(r"^ +([@\w-]+)$", listed, re.MULTILINE)
    return set(names).union(*(system_calls(name) for name in names if name[0] == "@"))
