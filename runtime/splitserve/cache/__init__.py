"""Accounts for KV pages: who holds them, and which prefixes they spell."""
