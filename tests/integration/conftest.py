import pytest
from filelock import FileLock

from sgdlab.pipeline.scaffold import create_study
from tests.helpers import TINY
from tests.integration.study import Study


@pytest.fixture(scope="session")
def finished_study(tmp_path_factory, worker_id):
    """A tiny study after `dvc repro` and a commit. pytest's workers share it, so only read it."""
    base = tmp_path_factory.getbasetemp()
    shared = (base if worker_id == "master" else base.parent) / "finished"
    study = Study(shared / "my study")
    with FileLock(shared / "lock"):
        if not (shared / "done").exists():
            create_study(study.directory)
            study.set_params(TINY | {"experiments": ["linreg", "autoencoder"]})
            study.repro()
            study.commit()
            (shared / "done").touch()
    return study


@pytest.fixture
def study(finished_study, tmp_path):
    """A copy of `finished_study`."""
    return finished_study.copy(tmp_path)
