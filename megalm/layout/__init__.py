"""Pure arithmetic of layouts: ranks, shards, stages, schedules and FLOPs."""
