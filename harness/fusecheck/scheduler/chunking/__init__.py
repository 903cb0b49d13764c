"""Computing a projection and its loss in chunks of rows, in the joint graph of a step."""
