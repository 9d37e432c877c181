"""What runs in the user's Python, with the user's rights. Nothing here is trusted."""
