"""The triton target: generated kernels for torch's tensors on NVIDIA GPUs."""
