"""Migrates the store whose URL is on stdin."""

import sys

from sqlalchemy.exc import DBAPIError

from toolcell_runtime.store.drivers import driver_for
from toolcell_runtime.store.migrations import upgrade

try:
    upgrade(driver_for(sys.stdin.read()))
except DBAPIError as error:
    sys.exit(str(error.orig))
