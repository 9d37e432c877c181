"""Python packages that are added to a running kernel. They live on its disk, as the user's ~/.local."""
