"""The parts of run_python that few programs need. Each is imported when it is first used."""
