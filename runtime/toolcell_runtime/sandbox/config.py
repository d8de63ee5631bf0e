"""The `[sandbox]` section of toolcell.toml."""

from typing import Literal, NamedTuple, Self

from pydantic import Field, model_validator

from toolcell_runtime.core.sections import Section
from toolcell_runtime.sandbox.kubernetes_config import KubernetesConfig
from toolcell_runtime.sandbox.spec import Spec

_WARM_FORKS = 128


class Capabilities(NamedTuple):
    """What the rest of the runtime needs to know about an engine."""

    host_folders: bool
    """Granted folders are this host's, and so can be checked here."""
    own_jail: bool
    """Toolcell's system call allowlist applies, and loopback is the only network interface."""
    faster_engine: str = ""
    """An engine that starts sandboxes faster on the same host."""
    refill_delay_seconds: float = 0.25
    """The longest that a refill waits for a pause in calls: about as long as a start takes."""


_CAPABILITIES = {
    "docker": Capabilities(host_folders=True, own_jail=True, faster_engine="fork"),
    "fork": Capabilities(host_folders=True, own_jail=True, refill_delay_seconds=0.006),
    "kubernetes": Capabilities(host_folders=False, own_jail=False),
}


class SandboxConfig(Section):
    engine: Literal["docker", "fork", "kubernetes"] = "docker"
    """What runs the sandboxes. `"fork"` starts them many times faster than Docker does, but needs
    a privileged helper container. Kubernetes needs the package's `kubernetes` extra."""
    runtime: str = ""
    """An OCI runtime that Docker knows, such as `"runsc"` for gVisor, or a RuntimeClass on
    Kubernetes. If empty, the engine's default. It cannot be combined with `engine = "fork"`."""
    warm: int = Field(32, ge=0, le=4096)
    """The most warm sandboxes, for all tools together. With 0, every call waits for one to
    start. With `engine = "fork"`, whose sandboxes are smaller, the default is 128."""
    parallel_starts: int = Field(4, ge=1, le=256)
    """How many sandboxes may be starting at once."""
    start_seconds: float = Field(60, gt=0, le=3600)
    """The longest wait for a sandbox to start, and for a handler's imports."""
    kubernetes: KubernetesConfig = KubernetesConfig()
    """Settings for `engine = "kubernetes"`."""

    @property
    def capabilities(self) -> Capabilities:
        return _CAPABILITIES[self.engine]

    def engine_for(self, spec: Spec) -> str:
        """A template is privileged, so an image that an author has a say in is never forked."""
        is_ours = spec.built_in or spec.program.image == spec.program.base_image
        return "docker" if self.engine == "fork" and not is_ours else self.engine

    @model_validator(mode="before")
    @classmethod
    def _keeps_more_forks_warm(cls, given: object) -> object:
        if isinstance(given, dict) and given.get("engine") == "fork":
            return {"warm": _WARM_FORKS} | given
        return given

    @model_validator(mode="after")
    def _keeps_its_runtime(self) -> Self:
        if self.engine == "fork" and self.runtime:
            raise ValueError(
                f'engine = "fork" cannot run sandboxes under runtime = "{self.runtime}". Remove '
                'the runtime, or keep it and set engine = "docker"'
            )
        return self

    @model_validator(mode="after")
    def _names_its_engine(self) -> Self:
        if self.kubernetes.model_fields_set and "engine" not in self.model_fields_set:
            raise ValueError(
                "[sandbox.kubernetes] would be ignored, and tools would run on this host's Docker. "
                'Add engine = "kubernetes" under [sandbox], or engine = "docker" if that is meant'
            )
        return self
