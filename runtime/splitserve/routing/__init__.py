"""Chooses engines for a request, and carries it on elsewhere when one fails."""
