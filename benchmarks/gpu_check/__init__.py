"""`make gpu-check`: checks the device back end against the CPU, then times it beside PyTorch."""
