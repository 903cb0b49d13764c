"""Kernels over blocks of any rank, for fusions that Inductor's two loops cannot express.

Inductor gives a kernel one parallel loop and one reduction loop. A norm followed by quantisation
needs three (rows, groups, and the elements of a group), and a norm's backward reduces along both of
its two. Here the loops of several nodes are cut until they line up, and each piece becomes one
dimension of a Triton block:

    nests -> axes -> program -> tiling -> cost -> source

`merging` chooses the nodes, and `launch` hands the kernel to Inductor's wrapper.
"""
