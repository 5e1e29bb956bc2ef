"""The search space, the Gaussian process, the ask/tell tuner, and the jobs that run it."""
