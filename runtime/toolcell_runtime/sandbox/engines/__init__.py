"""What starts containers: the Engine interface, and one package for each engine."""
