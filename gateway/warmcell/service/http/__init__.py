"""The service for kernels on a gateway. It needs nothing of Linux."""
