"""The operations: planned on shapes once, and run by any backend."""
