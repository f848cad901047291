"""Moves KV pages between an engine and the places that keep them, off the scheduler's thread."""
