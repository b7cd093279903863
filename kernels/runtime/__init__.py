"""Runs one call: chunks, carried state, the choice of backend, self-tests, replay and records."""
