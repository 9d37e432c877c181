"""The agent's care of /workspace."""
