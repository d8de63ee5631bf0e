"""The `[sandbox]` section of toolcell.toml."""

from typing import Literal, Self

from pydantic import Field, model_validator

from toolcell_runtime.core.sections import Section
from toolcell_runtime.sandbox.engines.kubernetes.config import KubernetesConfig


class SandboxConfig(Section):
    engine: Literal["docker", "kubernetes"] = "docker"
    runtime: str = Field("", description='An OCI runtime that the engine knows, such as "runsc".')
    warm: int = Field(32, ge=0, le=4096, description="Warm containers, of all tools together.")
    parallel_starts: int = Field(4, ge=1, le=256, description="Containers started at once.")
    start_seconds: float = Field(
        60, gt=0, le=3600, description="The longest wait for a container and its imports."
    )
    kubernetes: KubernetesConfig = KubernetesConfig()

    @model_validator(mode="after")
    def _names_its_engine(self) -> Self:
        if self.kubernetes.model_fields_set and "engine" not in self.model_fields_set:
            raise ValueError(
                "[sandbox.kubernetes] would be ignored, and tools would run on this host's Docker. "
                'Add engine = "kubernetes" under [sandbox], or engine = "docker" if that is meant'
            )
        return self
