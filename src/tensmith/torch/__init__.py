"""Tensmith for PyTorch programs. Needs the extra `torch`."""
