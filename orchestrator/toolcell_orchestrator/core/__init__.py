"""Values and small functions that every other folder uses: messages, events, errors, settings."""
