"""Jupyter's protocol: messages, their framing, and what they show of a kernel. It needs nothing of Linux."""
