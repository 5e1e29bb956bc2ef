"""Small results with known values, and the released directories, for tests of the tables."""

import shutil
import tarfile
from itertools import product

from sgdlab.core.presentation import Presentation
from sgdlab.pipeline.layout import OUTPUT_DIRECTORIES
from sgdlab.results.metadata import ComparisonMetadata, ReplayMetadata, VariantMetadata
from sgdlab.results.problem import ProblemResults
from sgdlab.results.tables import write_index, write_tables
from tests.helpers import ROOT

HYPERPARAMETERS = {"lr": 0.1 + 0.2, "kappa": 100, "mode": "1.5", "betas": [0.9, 0.99]}
PROVENANCE = {"commit": "c0ffee", "versions": {"numpy": "2.0", "torch": None}, "hardware": "znver3"}
FINAL_LOSSES = {"sgd": 4.0, "hb": 3.0, "adam": 2.0}  # of seed 0 at batch size 8
RELEASED_ARCHIVES = {1: "study.tar.xz", 2: "study-d5658d6.tar.xz"}


def create_record(final_loss):
    """Return a record of two seeds and two epochs. The second seed ends 1% above `final_loss`."""
    shared = {"settings": HYPERPARAMETERS, "provenance": PROVENANCE}
    runs = []
    for seed in range(2):
        losses = [999.0, 2 * final_loss, final_loss * (1 + seed / 100)]
        curve = [{"epoch": e, "train_loss": loss, "steps": 10 * e} for e, loss in enumerate(losses)]
        runs.append(
            shared | {"diverged": False, "curve": curve, "device": "cpu", "key": f"r{seed}"}
        )
    trial = shared | {"phase": "coarse", "seed": 0, "epochs": 1, "steps": 10, "key": "t0"}
    trials = [trial | {"score": 1 / 3, "dropped": False}, trial | {"score": None, "dropped": True}]
    tuning = {"score": "train_loss", "chosen": HYPERPARAMETERS, "edges": ["lr"], "trials": trials}
    record = {"precision": "fp32", "images": {"train": 80, "test": 20}, "data_sha256": "da7a"}
    return record | {"tuning": tuning, "runs": runs}


def create_problem_results(batch_sizes=(8,), optimizers=("sgd", "hb"), **changes):
    """Return results of `toy`, whose final loss is FINAL_LOSSES times a batch size over 8."""
    variants = {f"batch{n}": VariantMetadata(batch_size=n, epochs=2) for n in batch_sizes}
    presentation = Presentation(
        title="Toy", data="toys", model="MLP", curves={"train_loss": "loss"}, headline="train_loss"
    )
    fields = {"name": "toy", "profile": "quick", "seeds": 2, "score": "train_loss"} | changes
    metadata = ComparisonMetadata(
        optimizers=list(optimizers), variants=variants, presentation=presentation, **fields
    )
    records = {
        (f"batch{size}", optimizer): create_record(FINAL_LOSSES[optimizer] * size / 8)
        for size, optimizer in product(batch_sizes, optimizers)
    }
    return ProblemResults(metadata, records)


def write_directory(root, *experiments):
    """Write the tables and index of `experiments` to `root`, and return `root`."""
    for results in experiments:
        write_tables(root, results)
    names = [results.metadata.name for results in experiments]
    write_index(root, [name for name in names if name != ReplayMetadata.name])
    return root


def extract_released_directory(format_version, parent_directory):
    """Return a copy, in `parent_directory`, of the study that wrote `format_version`."""
    with tarfile.open(ROOT / "tests/released" / RELEASED_ARCHIVES[format_version]) as archive:
        archive.extractall(parent_directory, filter="data")
    return next(parent_directory.rglob("dvc.yaml")).parent


def copy_as_published(study, directory, include_archive):
    """Copy what `sgdlab publish` kept of the released `study` to `directory`, and return that."""
    for name in filter(lambda name: (study / name).exists(), OUTPUT_DIRECTORIES):
        shutil.copytree(study / name, directory / name)
    shutil.copy(study / "params.yaml", directory)
    if include_archive:
        entries = shutil.ignore_patterns("*.pt")
        store = shutil.copytree(study / ".store/finished", directory / "entries", ignore=entries)
        shutil.make_archive(directory / "runs", "zip", store)
        shutil.rmtree(store)
    return directory
