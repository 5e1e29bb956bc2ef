"""The provenance of published results."""

from sgdlab.pipeline.publish import PROVENANCE_FILE, write_provenance
from sgdlab.utils.files import read_json


def test_provenance_needs_no_git(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    write_provenance(tmp_path, {}, [])
    provenance = read_json(tmp_path / PROVENANCE_FILE)
    assert (provenance["commit"], provenance["uncommitted_code"]) == (None, [])
