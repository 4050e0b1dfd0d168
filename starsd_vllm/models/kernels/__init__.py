"""The kernels of the tuned paths.

x86 CPUs     llama.c with attention.h, linear.h and simd.h, which native.py compiles and loads
Other CPUs   int8.py, which has linear layers from torch's own int8 operators
GPUs         tree_attention.py, rowwise.py and recurrent.py, in Triton
"""
