"""The service for kernels that this process runs."""
