from tensorctl_engine.runtime.parallel import ANALYSIS_THREADS as ANALYSIS_THREADS
from tensorctl_engine.runtime.schedule import run_jobs as run_jobs
