"""Everything that is text: templates, tokens, stop strings."""
