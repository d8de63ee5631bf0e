"""The `[sandbox]` section of toolcell.toml."""

from typing import Literal, Self

from pydantic import Field, model_validator

from toolcell_runtime.core.sections import Section
from toolcell_runtime.sandbox.kubernetes_config import KubernetesConfig


class SandboxConfig(Section):
    engine: Literal["docker", "kubernetes"] = "docker"
    """What runs the sandboxes. Kubernetes needs the package's `kubernetes` extra."""
    runtime: str = ""
    """An OCI runtime that Docker knows, such as `"runsc"` for gVisor, or a RuntimeClass on
    Kubernetes. If empty, the engine's default."""
    warm: int = Field(32, ge=0, le=4096)
    """The most warm sandboxes, for all tools together. With 0, every call waits for one to
    start."""
    parallel_starts: int = Field(4, ge=1, le=256)
    """How many sandboxes may be starting at once."""
    start_seconds: float = Field(60, gt=0, le=3600)
    """The longest wait for a sandbox to start, and for a handler's imports."""
    kubernetes: KubernetesConfig = KubernetesConfig()
    """Settings for `engine = "kubernetes"`."""

    @model_validator(mode="after")
    def _names_its_engine(self) -> Self:
        if self.kubernetes.model_fields_set and "engine" not in self.model_fields_set:
            raise ValueError(
                "[sandbox.kubernetes] would be ignored, and tools would run on this host's Docker. "
                'Add engine = "kubernetes" under [sandbox], or engine = "docker" if that is meant'
            )
        return self
