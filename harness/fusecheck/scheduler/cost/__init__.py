"""What kernels cost, from sizes and the device's description alone."""
