"""Runs the plan with no cluster: in memory for `render`, and as processes for `up`."""
