"""Turns the configuration and a grant into what a tool can reach."""

from pathlib import Path
from typing import Any

from toolcell_runtime.egress.broker import Broker
from toolcell_runtime.egress.config import EgressConfig, Reach
from toolcell_runtime.egress.masking import Masker, Masks
from toolcell_runtime.egress.secrets import read_secret


class Plan:
    def __init__(self) -> None:
        self.ports: tuple[int, ...] = ()
        self.environment: tuple[tuple[str, str], ...] = ()
        self.description: dict[str, Any] = {}
        self._masks = Masks(())

    def open(self) -> Broker:
        return Broker()

    def mask(self, data: bytes) -> bytes:
        """Masks the secrets that this tool may hold."""
        return self._masks.mask(data)

    def masker(self) -> Masker:
        return Masker(self._masks)


class Egress:
    def __init__(self, config: EgressConfig) -> None:
        self._config = config
        self._masks = Masks(read_secret(name, source) for name, source in config.secrets.items())

    def watched_files(self) -> list[Path]:
        return [source.file for source in self._config.secrets.values() if source.file]

    def plan(self, reach: Reach) -> Plan:
        return Plan()

    def mask(self, data: bytes) -> bytes:
        return self._masks.mask(data)

    def masker(self) -> Masker:
        return Masker(self._masks)
