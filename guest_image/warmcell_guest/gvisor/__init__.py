"""What the agent does under gVisor in the place of Linux. It runs as root."""
