from tensorctl_engine.backends.tally import Tally as Tally
