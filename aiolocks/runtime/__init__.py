"""Runs the core on an event loop, and ties holds to their owners."""
