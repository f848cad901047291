"""The operator, and the `splitserve` command."""
