"""Errors, files, locks, digests, seeds and process-wide state, which every layer uses."""
