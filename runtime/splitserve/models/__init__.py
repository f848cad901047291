"""Model families: packed tokens in, hidden states out."""
