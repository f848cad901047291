"""How the ranks of one worker find each other, watch each other, and compute together."""
