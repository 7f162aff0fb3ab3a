"""Jobs of several processes: joining, agreeing, signals and failures."""
