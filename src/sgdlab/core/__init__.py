"""The `Problem` interface, run configurations, and the job and task abstractions."""
