"""What is kept under `home` and in the state folder, apart from kernels."""
