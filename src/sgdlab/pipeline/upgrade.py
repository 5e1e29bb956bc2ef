"""`sgdlab upgrade`: updates a study to the installed release, and preserves the user's files."""

import re
import shutil
from collections.abc import Collection, Iterator
from itertools import count
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from sgdlab.pipeline.params_file import PARAMS_FILE, dump_yaml, read_yaml
from sgdlab.pipeline.scaffold import (
    MANIFEST_FILE,
    PATTERN_FILES,
    USER_FILES,
    list_template_files,
    write_manifest,
)
from sgdlab.problems.registry import BUILT_IN_PROBLEMS
from sgdlab.utils.code_digests import PACKAGE_DIRECTORY
from sgdlab.utils.digests import compute_file_digest
from sgdlab.utils.errors import StudyError
from sgdlab.utils.files import open_atomic, read_json

# Version 0.1.0 wrote no manifest to its studies.
FIRST_RELEASE_MANIFEST = Path(__file__).with_name("manifest-0.1.0.json")
# This pattern would ignore data/README.md, which keeps a dependency of `plan` in git.
OBSOLETE_PATTERN = b"/data/"


def upgrade_study(directory: Path) -> Iterator[str]:
    """Upgrade the study in `directory`, and yield a message for each change."""
    params_file = directory / PARAMS_FILE
    params = read_yaml(params_file) if params_file.exists() else None
    if not isinstance(params, dict) or "optimizers" not in params:
        raise StudyError(f"{directory.absolute()} is not the root of a study; nothing was changed")
    # A clone of sgdlab gets its code from git.
    is_clone = (directory / "src" / "sgdlab").resolve() == PACKAGE_DIRECTORY.resolve()
    if (directory / "dvc.yaml").exists() and not is_clone:
        yield from _upgrade_files(directory)
    yield from _append_missing_keys(params_file, params)


def _append_missing_keys(file: Path, params: dict[str, object]) -> Iterator[str]:
    """Append the keys that `params` lacks, with their default values. Other bytes are unchanged."""
    problems = params.get("problems")
    experiments = ["linreg", *BUILT_IN_PROBLEMS, *(problems if isinstance(problems, dict) else ())]
    defaults = {
        "experiments": f"[{', '.join(experiments)}] # what runs",
        "problems": "{} # your own models and data",
        "kernels": "true # false trains in plain PyTorch",
    }
    lines = {key: f"{key}: {text}" for key, text in defaults.items() if key not in params}
    if not lines:
        return
    old_content = file.read_bytes()
    newline = "\r\n" if b"\r\n" in old_content else "\n"
    new_content = old_content + newline.join(["", *lines.values(), ""]).encode()
    try:
        YAML(typ="safe").load(new_content)
    except YAMLError:
        header = f"Cannot append to {PARAMS_FILE}. Add these keys; dvc.yaml requires `experiments`:"
        yield "\n".join([header, *lines.values()])
        return
    _write_bytes(file, new_content)
    yield f"Added to {PARAMS_FILE}: {', '.join(lines)}."


def _upgrade_files(directory: Path) -> Iterator[str]:
    manifest_file = directory / MANIFEST_FILE
    manifest = read_json(manifest_file if manifest_file.exists() else FIRST_RELEASE_MANIFEST)
    templates, changed_count = list_template_files(), 0
    for name in sorted({*manifest, *templates}):
        file, template = directory / name, templates.get(name)
        old = file.read_bytes() if file.exists() else None
        new = template.read_bytes() if template else None
        if old is not None and new is not None and name in PATTERN_FILES:
            new = _merge_patterns(old, new)
        elif old == new or (name in USER_FILES and (old is not None or name in manifest)):
            continue
        elif old is not None and compute_file_digest(file) != manifest.get(name):
            if template and compute_file_digest(template) == manifest.get(name):
                continue  # the user's edit, to a file that this release does not change
            yield f"You had edited {name}. Your version is now {_back_up_file(file).name}."
            if template and name == "dvc.yaml":
                new, messages = _merge_user_stages(file, template, manifest)
                yield from messages
        changed_count += old != new
        if new is None:
            _remove_file(file)
        elif old != new:
            _write_bytes(file, new)
    write_manifest(directory, templates)
    if changed_count:
        yield f"Updated {changed_count} files of the pipeline. Commit them, then run `dvc repro`."


def _merge_patterns(old: bytes, new: bytes) -> bytes:
    lines = [line for line in old.splitlines() if line != OBSOLETE_PATTERN]
    return b"\n".join([*lines, *(line for line in new.splitlines() if line not in lines), b""])


def _merge_user_stages(
    file: Path, template: Path, released_files: Collection[str]
) -> tuple[bytes, list[str]]:
    """Return the dvc.yaml `template` with the user's stages from `file`, and any messages."""
    pipeline, messages = YAML().load(template), []
    old_stages = read_yaml(file).get("stages", {})
    user_stages = {n: s for n, s in old_stages.items() if not _is_released(s, released_files)}
    for name, stage in user_stages.items():
        new_name = name
        while new_name in pipeline["stages"] or (new_name != name and new_name in user_stages):
            new_name += "_yours"
        if new_name != name:
            messages.append(f"The pipeline has a stage {name}, so yours is now {new_name}.")
        pipeline["stages"][new_name] = stage
    return dump_yaml(pipeline).encode() if user_stages else template.read_bytes(), messages


def _is_released(stage: Any, released_files: Collection[str]) -> bool:
    """Return whether `stage` runs a script in `released_files`. Names differ between releases."""
    command = stage.get("do", stage).get("cmd") if isinstance(stage, dict) else None
    scripts = re.findall(r"-m stages\.(\w+)", str(command))
    return any(f"stages/{script}.py" in released_files for script in scripts)


def _back_up_file(file: Path) -> Path:
    candidates = (file.with_name(f"{file.name}.yours{number or ''}") for number in count())
    backup = next(path for path in candidates if not path.exists())
    _write_bytes(backup, file.read_bytes())
    return backup


def _write_bytes(path: Path, content: bytes) -> None:
    with open_atomic(path) as file:
        file.write(content)


def _remove_file(file: Path) -> None:
    file.unlink()
    if {path.name for path in file.parent.iterdir()} <= {"__pycache__"}:
        shutil.rmtree(file.parent)
