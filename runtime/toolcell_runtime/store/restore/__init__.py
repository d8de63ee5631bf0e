"""Makes backups, and detects that a store has been restored from one."""
