"""The numbers in the README and docs/results.md are those of the published files."""

import json
import re
import shlex
from itertools import pairwise, product

import pandas as pd

from sgdlab.pipeline.params_file import apply_override, read_yaml
from sgdlab.pipeline.plan import plan_study
from sgdlab.reproduction.published_values import load_authors_curves
from sgdlab.results.load import load_results
from sgdlab.results.tables import list_experiments
from tests.helpers import ROOT, get_default_params, read_code_blocks

README = (ROOT / "README.md").read_text()
RESULTS_PAGE = (ROOT / "docs/results.md").read_text()
PUBLISHED = ROOT / "docs/results/laptop"


def read_section(title):
    return " ".join(re.search(rf"## {title}\n(.*?)\n## ", README, re.S)[1].split())


def apply_command_overrides(command):
    """Return the default parameters, with each `-S` of the shell `command` applied."""
    params, arguments = get_default_params(), shlex.split(command.replace("\\\n", ""))
    for flag, override in pairwise(arguments):
        if flag == "-S":
            apply_override(params, override)
    return params


def test_the_findings_quote_the_published_page_and_have_no_other_number():
    text, page = read_section("What we found"), (PUBLISHED / "report/README.md").read_text()
    slopes, losses = (pd.read_csv(PUBLISHED / f"metrics/replay/table{n}.csv") for n in (1, 2))
    claims = pd.read_csv(PUBLISHED / "report/claims.csv")
    judged = claims[~(claims.verdict + claims.replay_verdict).str.contains("no verdict")]
    answer = page.partition("\n![")[0].split("\n\n")[1:]
    assert len(answer) == 3
    for expected in (
        *map(str.strip, answer),
        f"slopes to within {(slopes.slope - slopes.report).abs().max():.2f}",
        f"losses to within {losses.difference_percent.abs().max()}%",
        f"Of the {len(judged)} claims with both verdicts, "
        f"{(judged.verdict != judged.replay_verdict).sum()} change",
    ):
        assert expected in text
        text = text.replace(expected, "")
    assert not re.findall(r"\d", re.sub(r"\]\(.*?\)|\(2018\)|CIFAR-10", "", text))


def test_the_manual_names_the_switch_that_changes_each_published_verdict():
    switches = pd.read_csv(ROOT / "docs/results/switches/verdicts.csv", index_col="switch")
    claims = pd.read_csv(PUBLISHED / "report/claims.csv", index_col=0)
    changes = []
    for number, verdicts in switches.drop(columns="scale").items():
        replay, fair = claims.loc[number, ["replay_verdict", "verdict"]]
        assert (verdicts.iloc[0], verdicts.iloc[-1]) == (replay, fair)
        if replay != fair:
            last_change = verdicts[verdicts != verdicts.shift()].index[-1]
            changes.append((number, replay, fair, last_change.partition(":")[0]))
    row = r"^\| (\d\w): .*? \| (\w+) \| (\w+) \| (.*?) \|$"
    assert re.findall(row, RESULTS_PAGE, re.M) == changes


def test_the_manuals_resnet_errors_are_the_published_ones():
    sources = {
        "the replay": pd.read_csv(PUBLISHED / "plots/replay/resnet_curves.csv"),
        "Kumar and Varshney": load_authors_curves(),
    }
    for (title, source), (first, last) in product(sources.items(), [(17, 20), (10, 13)]):
        curves = source.query(f"variant == 'decay8' and {first} <= epoch <= {last}")
        errors = curves.groupby("optimizer").test_error.mean()[["sgd", "hb", "nag", "asgd", "adam"]]
        cells = " | ".join(f"{100 * error:.1f}" for error in errors)
        assert f"| epochs {first} to {last}, {title} | {cells} |" in RESULTS_PAGE


def test_the_manuals_batch_128_table_is_the_published_one():
    table = pd.read_csv(PUBLISHED / "metrics/replay/table3.csv").query("variant == 'decay128'")
    assert list(table.optimizer) == ["sgd", "asgd"]
    for title, prefix in ("the replay", ""), ("Kumar and Varshney", "report_"):
        errors = " | ".join(f"{100 * error:.2f}" for error in table[f"{prefix}test_error"])
        losses = " | ".join(f"{loss:.3f}" for loss in table[f"{prefix}validation_loss"])
        assert f"| test error in percent, {title} | {errors} |" in RESULTS_PAGE
        assert f"| validation loss, {title} | {losses} |" in RESULTS_PAGE


def test_the_published_tables_give_the_published_rankings():
    for problem, ranking in load_results(PUBLISHED).ranking.groupby("problem"):
        expected = pd.read_csv(PUBLISHED / f"metrics/{problem}/ranking.csv").drop(columns="scale")
        actual = ranking[expected.columns].reset_index(drop=True)
        pd.testing.assert_frame_equal(actual, expected, check_dtype=False, rtol=1e-6)
    assert list_experiments(PUBLISHED) == ["linreg", "autoencoder", "resnet", "replay"]


def test_the_documented_command_gives_the_published_runs_parameters():
    command = read_code_blocks("results.md", "sh")[0]
    assert apply_command_overrides(command) == read_yaml(PUBLISHED / "params.yaml")


def test_the_speedups_are_those_of_the_benchmarks():
    rows = json.loads((ROOT / "benchmarks/results.json").read_text())
    ratios = {row["name"]: row["ratio"] for row in rows}
    names = [
        "linear regression, kappa 4096, 10x10 grid",
        *(f"autoencoder, batch {size}, geometric mean" for size in (1, 8)),
        *(f"PreResNet-44, batch {size}, fp32, cpu" for size in (8, 128)),
        *(f"PreResNet-44, batch {size}, fp32, cpu, against tuned PyTorch" for size in (8, 128)),
        *(f"PreResNet-44, batch 8, {precision}, cuda" for precision in ("fp32", "bf16")),
        "tuning and training six optimizers on the autoencoder",
        "AccSGD.step, weight decay 0",
    ]
    stated = re.findall(r"([\d.]+)×", read_section("Speed"))
    digits = [len(number.partition(".")[2]) for number in stated]
    assert stated == [f"{ratios[n]:.{d}f}" for n, d in zip(names, digits, strict=True)]


def test_the_example_plans_a_users_optimizer_on_a_users_problem(user_code_directory):
    (example,) = read_code_blocks("../README.md", "python")
    code = example.rstrip().rpartition("\n")[0]  # without the call of `compare`
    command = next(b for b in read_code_blocks("../README.md", "sh") if "own_problems.mine" in b)
    (user_code_directory / "own_problems/mine.py").write_text(code)
    # Planning trains each class for a few steps.
    metadata = plan_study(apply_command_overrides(command)).experiments["mine"].metadata
    assert list(map(metadata.get_label, metadata.optimizers)) == ["SGD", "Adam", "RAdam"]
