"""What the emitted programs call: transfers, reductions, replicas and CUDA graphs."""
