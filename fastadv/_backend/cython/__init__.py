"""The compiled kernels. numpy_backend.py selects their build for this processor's instruction set."""
