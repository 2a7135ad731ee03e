from tensorctl_engine.core.tolerance import Tolerance as Tolerance
from tensorctl_engine.core.tolerance import given_tolerance as given_tolerance
