"""What is built on the compiler: optimize, compress, and the measuring that both rely on."""
