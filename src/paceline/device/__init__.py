"""One device: its choice, precision, transfers, CUDA graphs and CPU kernels."""
