"""What ships as toolcell-client imports only what Python 3.10, Windows and its dependencies have.

`make lint` also checks its types for Python 3.10 on Windows, and test_distribution.py installs it.
"""

import ast
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import toolcell

CLIENT = Path(__file__).parents[2] / "client"
PROJECT = tomllib.loads((CLIENT / "pyproject.toml").read_text())
LEFT_OUT = {CLIENT / name[1:] for name in PROJECT["tool"]["hatch"]["build"]["exclude"]}
SHIPPED = sorted(set(CLIENT.glob("toolcell/**/*.py")) - LEFT_OUT)
DEPENDENCIES = ("google.protobuf", "google.rpc", "grpc", "platformdirs", "typing_extensions")
UNIX_ONLY = ["fcntl", "grp", "pty", "pwd", "resource", "termios"]


def module_name(path):
    return ".".join(path.relative_to(CLIENT).with_suffix("").parts).removesuffix(".__init__")


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 10))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def within(name, packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def run(code, **options):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options)


def test_it_imports_only_itself_and_its_dependencies():
    # OpenTelemetry is used only if the application has it, or through the `telemetry` extra.
    allowed = [*sys.stdlib_module_names, *DEPENDENCIES, "opentelemetry", "toolcell"]
    missing = ["tomllib", *map(module_name, LEFT_OUT)]
    assert not [
        (module_name(path), name)
        for path in SHIPPED
        for name in imports_of(path)
        if within(name, missing) or not (within(name, allowed) or "integrations" in path.parts)
    ]


def test_it_loads_without_unix_modules_or_opentelemetry():
    needs_extras = ["toolcell.integrations", "toolcell.telemetry.reporter"]
    modules = [name for name in map(module_name, SHIPPED) if not within(name, needs_extras)]
    hidden = [*UNIX_ONLY, "opentelemetry", "tomllib"]
    code = f"import sys; sys.modules.update(dict.fromkeys({hidden})); import {', '.join(modules)}"
    assert run(code).stderr == ""


def test_the_stubs_do_not_insist_on_the_generator_s_versions():
    checks = ("runtime_version", "GRPC_GENERATED_VERSION")
    strict = [path.name for path in SHIPPED if any(word in path.read_text() for word in checks)]
    assert not strict, "Run `make stubs`."


def test_on_windows_an_address_is_asked_for(monkeypatch):
    monkeypatch.delenv("TOOLCELL_ADDRESS", raising=False)
    monkeypatch.setenv("TOOLCELL_HOME", "state")
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(toolcell.ConfigError, match="HOST:PORT"):
        toolcell.Client()
    toolcell.Client("127.0.0.1:1").close()


def test_both_distributions_have_one_version():
    whole = tomllib.loads((CLIENT.parent / "pyproject.toml").read_text())
    assert PROJECT["project"]["version"] == whole["project"]["version"]


@pytest.mark.parametrize(("client_version", "refused"), [("7.0", False), ("7.1", True)])
def test_two_versions_together_fail_with_the_remedy(tmp_path, client_version, refused):
    for name in ("toolcell-7.0", f"toolcell_client-{client_version}"):
        (tmp_path / f"{name}.dist-info").mkdir()
    loaded = run(f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import toolcell")
    assert loaded.returncode == refused
    assert ("pip uninstall toolcell toolcell-client" in loaded.stderr) == refused
