"""Makes packages for pip to find in a folder, so that no test needs an index."""

import io
import tarfile
import zipfile


def wheel(folder, name, *, version="1.0", tag="py3-none-any", requires=(), code=""):
    info = f"{name}-{version}.dist-info"
    metadata = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {r}" for r in requires)]
    with zipfile.ZipFile(folder / f"{name}-{version}-{tag}.whl", "w") as archive:
        archive.writestr(f"{name}.py", code)
        archive.writestr(f"{info}/METADATA", "\n".join(["Metadata-Version: 2.1", *metadata, ""]))
        archive.writestr(
            f"{info}/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n"
        )
        archive.writestr(f"{info}/RECORD", "")


def source_package(folder, name, marker):
    """One whose build backend makes the marker file when it is run."""
    files = {
        "pyproject.toml": '[build-system]\nrequires=[]\nbuild-backend="mark"\nbackend-path=["."]',
        "mark.py": f"open({str(marker)!r}, 'w').close()",
    }
    path = folder / f"{name}-1.0.tar.gz"
    with tarfile.open(path, "w:gz") as archive:
        for file, text in files.items():
            member = tarfile.TarInfo(f"{name}-1.0/{file}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return path


def only_from(folder):
    return {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(folder)}
