"""The `toolcell` command."""
