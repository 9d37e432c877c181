"""The agent: process 1, which runs as root and is the guest's end of the Link."""
