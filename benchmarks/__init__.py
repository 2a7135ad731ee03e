"""Every speed goal, measured beside its peer. See docs/performance.md."""
