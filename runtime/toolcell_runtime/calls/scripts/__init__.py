"""Scripts: calls of run_script, whose code calls other tools through the one call path."""
