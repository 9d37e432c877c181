"""The host's end of the Link, the one connection to a guest's agent."""
