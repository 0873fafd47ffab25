"""The CUDA back end: kernels become numba.cuda source, and that becomes PTX and machine code."""
