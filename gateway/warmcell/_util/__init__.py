"""Small tools that know nothing of kernels."""
