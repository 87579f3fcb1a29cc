"""The searcher: how far to probe and when to stop, for every backend."""
