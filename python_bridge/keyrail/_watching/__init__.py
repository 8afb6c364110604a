"""Checking and timing what devices do."""
