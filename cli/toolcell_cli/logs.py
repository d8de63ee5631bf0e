"""Logging for the commands that run a server."""

import logging

from toolcell_cli.output import plain


class _EscapingFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return plain(super().formatMessage(record))


def log_warnings() -> None:
    """Logs warnings to stderr, escaped because they can quote a provider or a caller."""
    handler = logging.StreamHandler()
    handler.setFormatter(_EscapingFormatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
