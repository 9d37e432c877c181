"""What many kernels can use, by name: saved states and datasets."""
