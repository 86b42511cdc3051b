"""The CUDA kernels, compiled for the host and run on an emulated GPU."""
