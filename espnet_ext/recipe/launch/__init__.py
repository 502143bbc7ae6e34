"""Job arrays in the manner of Kaldi's run.pl, on this machine or on Slurm."""

# The local launcher sets this to the number of jobs that run at once and share the cores.
CONCURRENCY_VARIABLE = "ESPNET_EXT_CONCURRENT_JOBS"
