"""Speculative decoding: a proposer drafts tokens, and one pass keeps those that the model would have drawn."""
