"""A model as one object file for C programs: its kernels, the pool, its scripts, and a host that runs those."""
