"""Running work a block at a time on all cores, and reporting on it."""
