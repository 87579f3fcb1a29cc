"""Where an index keeps its rows, ids and codes."""
