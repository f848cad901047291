"""Decides what each step computes. Plain Python, with no device in sight."""
