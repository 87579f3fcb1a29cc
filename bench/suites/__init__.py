"""Each suite has `run(data)`, and `DATA`: the sets it runs on by default."""
