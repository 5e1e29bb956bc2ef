"""The `sgdlab` command, on this study's copy of the code. It works without installing sgdlab."""

from stages import run_stage

from sgdlab.cli import run_study_command

if __name__ == "__main__":
    run_stage(run_study_command)
