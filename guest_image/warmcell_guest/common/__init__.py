"""Code that runs both in the agent, as root, and in the user's Python."""
