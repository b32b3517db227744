"""Tuning a caller's own Triton kernel inside the caller's process. `tilepick.client.triton` is its public name."""
