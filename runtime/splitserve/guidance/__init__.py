"""Grammars and logit processors, which steer a request's tokens from the host."""
