"""Opening a workspace and moving its files, beside `docker run`, `docker exec` and `docker cp`."""

import os
import subprocess
from contextlib import contextmanager
from functools import partial

from bench.baselines import HARDENED
from bench.environment import image_of
from bench.timing import Row, p50, timed

SMALL_FILES, SMALL_BYTES = 1000, 2048
LARGE_MIB = 256
# A file of 256 MiB needs more than the default limits, on both sides.
CONFIG = "[grants.run_python.limits]\nmemory_mib = 1024\nscratch_mib = 600\n"
FLAGS = [flag.replace("512m", "1024m").replace("256m", "600m") for flag in HARDENED]
# Between a put and its get, every byte is changed in the sandbox, so that what comes back has never
# been stored. The files end up outside the work folder, or this call would return and store them.
NEW_BYTES = bytes(reversed(range(256)))
CHANGE = """
import pathlib
folder = pathlib.Path({source!r}).rename({target!r})
for path in folder.iterdir():
    with path.open("r+b", buffering=0) as file:
        while data := file.read(2**20):
            file.seek(-len(data), 1)
            file.write(data.translate(bytes(reversed(range(256)))))
"""


def workspace_files(env):
    """Each put and each get has new, random contents, so that the blob store can skip none."""
    rounds = max(1, env.calls // 40)
    times = {}
    with env.serving(CONFIG) as runtime:
        image, client = image_of(runtime, "run_python"), runtime.client()
        for _ in range(rounds):
            env.settle(runtime)
            for name, took in _round(client, image, env.folder()):
                times.setdefault(name, []).append(took)

    def row(measure, key, rival, target=None):
        return Row(measure, p50(times[key]), "ms", rival, p50(times[f"{key} {rival}"]), target)

    small, large = f"{SMALL_FILES:,} files of 2 KiB", f"one file of {LARGE_MIB} MiB"
    return [
        row("Opening a workspace", "open", "docker run"),
        *(
            row(f"{verb.title()} {what}", f"{verb} {size}", rival, target)
            for what, size, target in ((small, "small", 2), (large, "large", 1))
            for verb in ("put", "get")
            for rival in ("docker exec", "docker cp")
        ),
    ]


def _round(client, image, folder):
    """Yields (name, milliseconds). Every way starts and ends with files on the host's disk."""
    sizes = {
        "small": dict.fromkeys((f"{n}.txt" for n in range(SMALL_FILES)), SMALL_BYTES),
        "large": {"data.bin": LARGE_MIB * 2**20},
    }
    opened = []
    yield "open", timed(lambda: opened.append(_open(client)))
    with opened[0] as workspace, _container(image) as (container, took):
        yield "open docker run", took
        for size, files in sizes.items():
            source = folder / size
            source.mkdir()
            for name, length in files.items():
                (source / name).write_bytes(os.urandom(length))
            ways = {
                "": (workspace, _put, _change, _get),
                " docker exec": (container, _exec_put, partial(_exec_change, "/tmp"), _exec_get),
                " docker cp": (container, _cp_put, partial(_exec_change, "/volume"), _cp_get),
            }
            for way, (place, put, change, get) in ways.items():
                (copy := folder / f"{size} copy{way}").mkdir()
                yield f"put {size}{way}", timed(partial(put, place, source))
                change(place, size)
                yield f"get {size}{way}", timed(partial(get, place, source, copy))
                for name in files:
                    expected = (source / name).read_bytes().translate(NEW_BYTES)
                    assert (copy / size / name).read_bytes() == expected
                    (copy / size / name).unlink()
            for name in files:
                (source / name).unlink()


def _open(client):
    """A workspace that has answered, as a container that has started has."""
    workspace = client.workspace()
    workspace.list()
    return workspace


def _put(workspace, source):
    workspace.put_many({f"{source.name}/{path.name}": path for path in source.iterdir()})


def _change(workspace, name):
    call = workspace.call("run_python", {"code": CHANGE.format(source=name, target=f"/tmp/{name}")})
    assert call.outcome == "OK" and not call.files, call.error


def _get(workspace, source, copy):
    (copy / source.name).mkdir()
    paths = (f"/tmp/{source.name}/{name}" for name in os.listdir(source))
    for path, data in workspace.get_many(paths).items():
        (copy / path.removeprefix("/tmp/")).write_bytes(data)


@contextmanager
def _container(image):
    """`docker cp` cannot reach a tmpfs, so it gets a volume."""
    command = [
        "docker",
        "run",
        "-d",
        *FLAGS,
        "-v",
        "/volume",
        "--entrypoint",
        "sleep",
        image,
        "900",
    ]
    started = []
    took = timed(lambda: started.append(subprocess.check_output(command, text=True).strip()))
    try:
        yield started[0], took
    finally:
        subprocess.run(["docker", "rm", "-fv", started[0]], check=True, stdout=subprocess.DEVNULL)


def _pipe(first, second):
    with subprocess.Popen(first, stdout=subprocess.PIPE) as producer:
        subprocess.run(second, stdin=producer.stdout, check=True)


def _exec_put(container, source):
    """One tar stream, which is the quickest use of `docker exec`."""
    unpack = ["docker", "exec", "-i", container, "tar", "-xC", "/tmp"]
    _pipe(["tar", "-cC", source.parent, source.name], unpack)


def _exec_change(folder, container, name):
    code = CHANGE.format(source=f"{folder}/{name}", target=f"{folder}/{name}")
    as_owner = ["--user=0"] if folder == "/volume" else []
    subprocess.run(["docker", "exec", *as_owner, container, "python3", "-c", code], check=True)


def _exec_get(container, source, copy):
    _pipe(["docker", "exec", container, "tar", "-cC", "/tmp", source.name], ["tar", "-xC", copy])


def _cp_put(container, source):
    subprocess.run(["docker", "cp", "-q", source, f"{container}:/volume"], check=True)


def _cp_get(container, source, copy):
    subprocess.run(["docker", "cp", "-q", f"{container}:/volume/{source.name}", copy], check=True)
