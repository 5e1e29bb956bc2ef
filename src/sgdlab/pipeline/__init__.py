"""From `params.yaml` to jobs; the stages and commands; scaffolding and upgrades."""
