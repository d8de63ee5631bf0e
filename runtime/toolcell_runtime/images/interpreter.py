"""Finds out which Python an image has, by running it."""

import json

from pydantic import BaseModel, Field, ValidationError

from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.images.builder import Image, ImageBuilder

OLDEST = (3, 11)

_PROBE = """
import json, os, platform, sys
print(json.dumps(dict(
    path=sys.executable, version=sys.version_info[:3], machine=os.uname().machine,
    glibc=platform.libc_ver()[1],
)))
"""


class Interpreter(BaseModel):
    """An image's Python. The values come from an untrusted image, so each is validated."""

    path: str = Field(pattern=r"^/[\w./+-]+$")
    version: tuple[int, int, int]
    machine: str = Field(pattern=r"^\w+$")
    glibc: str = Field(pattern=r"^(2\.\d{1,3})?$")

    def compile_step(self, folder: str) -> str:
        """The arguments of a RUN that compiles a folder."""
        options = ["-q", "--invalidation-mode=unchecked-hash"]
        return json.dumps([self.path, "-I", "-S", "-m", "compileall", *options, folder])


def find_interpreter(builder: ImageBuilder, image: Image) -> Interpreter | None:
    answer = builder.run(image, ["python3", "-I", "-S", "-c", _PROBE])
    if answer is None:
        return None
    try:
        found = Interpreter.model_validate_json(answer)
    except ValidationError as error:
        raise SetupError(
            "The image's python3 did not report a valid path, version and platform."
        ) from error
    if found.version < OLDEST:
        raise SetupError(
            "The image has Python {}.{}, and handlers need {}.{} or later. Use a newer image, or "
            "give the tool a `command`.".format(*found.version[:2], *OLDEST)
        )
    return found
