"""Tells systemd when the runtime is ready and when it is stopping, as sd_notify(3) describes."""

import logging
import os
import socket

log = logging.getLogger(__name__)


def notify(state: str) -> None:
    """Does nothing unless systemd started this process as a service of Type=notify."""
    if not (address := os.environ.get("NOTIFY_SOCKET")):
        return
    abstract = address.startswith("@")
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.settimeout(1)
            sender.sendto(state.encode(), f"\0{address[1:]}" if abstract else address)
    except OSError as error:
        log.warning("Cannot notify systemd at %s: %s", address, error)
