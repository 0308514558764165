"""The vectorized kernels, compiled with the flags that setup.py selects by this module's suffix."""

include "loops.pxi"
