"""The subcommands of `toolcell audit`."""
