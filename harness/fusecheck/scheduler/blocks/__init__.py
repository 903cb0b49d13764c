"""Kernels over blocks of any rank, for fusions that Inductor's two loops cannot express.

Inductor gives a kernel one parallel loop and one reduction loop. A norm followed by quantisation
needs three (rows, groups, and the elements of a group), and a norm's backward reduces along both of
its two. Here the loops of several nodes are cut until they line up, and each piece becomes one
dimension of a Triton block:

    a rule -> trace -> axes -> tiling -> cost -> verify -> codegen -> launch

Any stage before `launch` can say no, and Inductor's graph is then as it was. docs/blocks.md
explains the IR.
"""
