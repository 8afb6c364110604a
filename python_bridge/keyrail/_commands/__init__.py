"""The parts of the `keyrail` command."""
