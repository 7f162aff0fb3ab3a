"""Running a model's layers on a mesh, inside `shard_map`."""
