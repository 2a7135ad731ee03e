"""The hooks on operations, backward passes and optimizers: one file for each framework.

Each has `install(hooks)`, which is called only for a listener that `wants_operations`.
"""
