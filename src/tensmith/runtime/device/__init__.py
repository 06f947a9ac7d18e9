"""Runs programs on accelerators. PyTorch supplies memory, streams and graphs; both it and Triton load on first use."""
