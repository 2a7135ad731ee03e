from tensorctl_engine.formats.checkpoint import *  # noqa: F403
