"""warmcell for models: as tools, over MCP, and inside Vanna."""
