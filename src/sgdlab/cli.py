"""The `sgdlab` command.

Subcommands that load pandas or torch import their modules only when they run.
"""

import argparse
import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from sgdlab.pipeline.scaffold import create_study
from sgdlab.pipeline.upgrade import upgrade_study
from sgdlab.pipeline.workspace import prepare_dvc_workspace
from sgdlab.utils.errors import StudyError


def _parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="sgdlab", description="Create, run and publish a study.")
    commands = parser.add_subparsers(dest="command", required=True)

    init = commands.add_parser("init", help="create a working copy of the pipeline")
    init.add_argument("directory", type=Path, help="a new or empty directory")

    status = commands.add_parser("status", help="count the finished and the pending runs")
    run = commands.add_parser("run", help="compute all pending runs in parallel, without DVC")
    for command in (status, run):
        command.add_argument(
            "experiments", nargs="*", metavar="EXPERIMENT", help="one of `experiments`, or replay"
        )
    destination = run.add_mutually_exclusive_group()
    destination.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="the output directory: new, or written by the same command",
    )
    destination.add_argument(
        "--store-only", action="store_true", help="write no results; `dvc repro` builds them later"
    )

    switches = commands.add_parser(
        "switches", help="go from the autoencoder's replay to its fair study, one change at a time"
    )
    switches.add_argument(
        "out",
        type=Path,
        metavar="DIR",
        help="the output directory: new, or written by the same command",
    )
    for command in (status, run, switches):
        command.add_argument(
            "-S",
            dest="overrides",
            action="append",
            default=[],
            metavar="KEY=VALUE",
            help="override a key of params.yaml, for this command only",
        )

    ranking = commands.add_parser("ranking", help="show the rankings, with seconds to the target")
    ranking.add_argument("directory", type=Path, nargs="?", default=Path(), help="default: .")

    report = commands.add_parser("report", help="build the report from results, without training")
    report.add_argument(
        "directories",
        type=Path,
        nargs="+",
        metavar="DIR",
        help="a study, or a directory that `publish` or `run --out` wrote",
    )
    report.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="the output directory"
    )

    publish = commands.add_parser("publish", help="copy this study's results, with provenance")
    publish.add_argument(
        "directory", type=Path, nargs="?", default=Path("docs/results"), help="default: %(default)s"
    )

    upgrade = commands.add_parser("upgrade", help="update a study to the installed release")
    upgrade.add_argument("directory", type=Path, nargs="?", default=Path(), help="default: .")
    return parser.parse_args(arguments)


def main(arguments: list[str] | None = None) -> None:
    """Run the command in `arguments`, by default those of this process."""
    arguments = sys.argv[1:] if arguments is None else arguments
    options = _parse_arguments(arguments)
    try:
        if options.command == "init":
            create_study(options.directory)
            print(f"Ready. Next: cd {shlex.quote(str(options.directory))} && dvc repro")
            print("Then commit the results, so that `dvc metrics diff` has them to compare with.")
        elif options.command == "upgrade":
            print("\n".join(upgrade_study(options.directory)) or "The study is up to date.")
        elif options.command == "ranking":
            from sgdlab.pipeline.ranking import format_rankings
            from sgdlab.results.load import load_results

            rankings = format_rankings(load_results(options.directory))
            print("\n\n".join(rankings) or "There is no ranking.")
        elif options.command == "report":
            from sgdlab.pipeline.build_report import build_report

            build_report(options.directories, options.out)
        elif Path("stages/__main__.py").exists():
            # The other commands use the study's copy of the code, as its stages do.
            os.execv(sys.executable, [sys.executable, "-m", "stages", *arguments])
        elif Path("stages/plan.py").exists():
            raise StudyError("an earlier release created this study; run `sgdlab upgrade` first")
        else:
            raise StudyError("this is not the root of a study; `sgdlab init` creates one")
    except (StudyError, OSError) as error:
        sys.exit(f"sgdlab: {error}")


def run_study_command(*arguments: str) -> None:
    """Run the command in `arguments` on the study in the working directory, in this process."""
    options = _parse_arguments(arguments)
    prepare_dvc_workspace()
    if options.command == "publish":
        from sgdlab.pipeline.publish import publish_results

        print(f"Published to {publish_results(options.directory)}")
    elif options.command == "switches":
        from sgdlab.pipeline.switches import run_switches

        run_switches(options.overrides, options.out)
    elif options.command == "status":
        from sgdlab.pipeline.status import print_status

        print_status(options.experiments, options.overrides)
    elif options.command == "run":
        from sgdlab.pipeline.run import fill_store, run_study

        if options.store_only:
            fill_store(options.experiments, options.overrides)
        else:
            run_study(options.experiments, options.overrides, options.out)
    else:
        main(list(arguments))
