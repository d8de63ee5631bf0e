"""Values, errors and small tools that every other layer uses."""
