"""Native kernels through llvmlite."""
