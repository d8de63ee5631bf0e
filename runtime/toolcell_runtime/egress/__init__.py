"""Controls sandboxes' outbound connections, and the secrets that those connections need."""

from toolcell_runtime.egress.broker import Broker
from toolcell_runtime.egress.config import EgressConfig, EgressGrant
from toolcell_runtime.egress.masks import Masker
from toolcell_runtime.egress.policy import Egress, EgressPolicy

__all__ = ["Broker", "Egress", "EgressConfig", "EgressGrant", "EgressPolicy", "Masker"]
