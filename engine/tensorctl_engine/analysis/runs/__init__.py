"""Finding where two runs of a model part. `compare.diff_runs` is the way in."""
