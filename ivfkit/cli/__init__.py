"""The `ivfkit` command."""
