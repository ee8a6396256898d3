"""The llvm target: kernels compiled for the host CPU, with no C compiler."""
