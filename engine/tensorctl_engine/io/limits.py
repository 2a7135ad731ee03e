from tensorctl_engine.io.validation import *  # noqa: F403
