"""Computing a projection and its loss in chunks of rows, in the joint forward and backward graph."""
