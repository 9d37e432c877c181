"""What a guest does for E2B's clients: results in their forms, further contexts, and watching a folder."""
