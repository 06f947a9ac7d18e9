"""The same fusion groups as Triton kernels. Generating them needs neither Triton nor PyTorch."""
