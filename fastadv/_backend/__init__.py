"""The back ends that do the per-row work, and the threads that run it."""
