"""Decoding in bfloat16 on a CPU, in C.

With torch's operations, a small model's step is a thousand calls that cost more than their arithmetic. Here it is five
calls a layer, which compute in float32 and share torch's OpenMP threads.
"""
