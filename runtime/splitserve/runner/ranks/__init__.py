"""Makes the ranks of an engine one `Runner`, one pool and one set of weights. Its leader decides for all."""
