"""Everything that is stored: the ledger, blobs, shared state, spans, conversations."""

from toolcell_runtime.store.audit.log import AuditLog
from toolcell_runtime.store.blobs.blob_store import BlobStore
from toolcell_runtime.store.config import StoreConfig
from toolcell_runtime.store.conversations import ConversationLog
from toolcell_runtime.store.ledger.ledger import Ledger, RequestExists
from toolcell_runtime.store.ledger.records import StoredCall
from toolcell_runtime.store.lifecycle import Store, open_store
from toolcell_runtime.store.spans import SpanRow, Spans, TraceSummary
from toolcell_runtime.store.state import State

__all__ = [
    "AuditLog",
    "BlobStore",
    "ConversationLog",
    "Ledger",
    "RequestExists",
    "SpanRow",
    "Spans",
    "State",
    "Store",
    "StoreConfig",
    "StoredCall",
    "TraceSummary",
    "open_store",
]
