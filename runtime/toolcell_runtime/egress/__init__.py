"""Everything that leaves a sandbox for the network, and the secrets that it may need there."""

from toolcell_runtime.egress.broker import Broker
from toolcell_runtime.egress.config import EgressConfig, EgressGrant
from toolcell_runtime.egress.masks import Masker
from toolcell_runtime.egress.policy import Egress, EgressPolicy

__all__ = ["Broker", "Egress", "EgressConfig", "EgressGrant", "EgressPolicy", "Masker"]
