from tensorctl_engine.io.sources import *  # noqa: F403
