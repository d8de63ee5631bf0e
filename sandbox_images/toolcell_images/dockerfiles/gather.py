"""Copies the running Python, and all that it loads, into one folder that works in any image."""

import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

target = Path(sys.argv[1])
stdlib = Path(sysconfig.get_path("stdlib"))
needless = shutil.ignore_patterns(
    *("site-packages", "dist-packages", "sitecustomize.py", "config-3*", "test", "ensurepip"),
    *("idlelib", "lib2to3", "pydoc_data", "tkinter", "_tkinter*", "turtledemo"),
)
shutil.copytree(stdlib, target / "lib" / stdlib.name, ignore=needless)
(target / "bin").mkdir()
shutil.copy(sys.executable, target / "bin/python3")

linked = subprocess.run(
    ["ldd", sys.executable, *target.rglob("*.so")], capture_output=True, text=True, check=True
).stdout
for library in set(re.findall(r"=> (/\S+)", linked)):
    shutil.copy(library, target / "lib")
loader = re.search(r"^\s+(/\S*/ld-\S+)", linked, re.MULTILINE)[1]  # type: ignore[index]
shutil.copy(loader, target / "lib/ld.so")
# The C library opens this one by name when a thread exits, so ldd does not list it.
libc = Path(re.search(r"=> (/\S+/libc\.so\S*)", linked)[1])  # type: ignore[index]
shutil.copy(libc.with_name("libgcc_s.so.1"), target / "lib")
