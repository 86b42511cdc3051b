"""What tests and benchmarks share: layers, the CUDA emulator, and readers of machine code."""
