"""A GPU that is only described: its tensors are fake, and its code is generated but not run.

Only `target` and `codegen` import Inductor, which a program must be able to configure first.
"""
