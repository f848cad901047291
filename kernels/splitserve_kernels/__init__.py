"""Triton kernels, each beside a plain torch twin: `norm.py` and `norm_twin.py` offer the same function.

The twins define what is right, and run wherever Triton does not. `suite` picks one set for a device.
"""
