"""The places in a guest that both the agent and the user's Python know."""

WORKSPACE = "/workspace"
