"""Merges the sections that configure a problem, and instantiates its class."""

import inspect
from collections.abc import Collection
from typing import Any

from sgdlab.api.inputs import compute_inputs_digest
from sgdlab.api.schema import ImagesEntry, ProblemEntry
from sgdlab.api.validation import check_keys, explain_validation_errors
from sgdlab.core.problem import Problem
from sgdlab.core.problem_spec import ProblemSpec
from sgdlab.data.sources import FOLDER_SOURCE
from sgdlab.problems.images import ImageProblem
from sgdlab.problems.registry import BUILT_IN_PROBLEMS
from sgdlab.training.user_errors import report_user_errors
from sgdlab.utils.classes import locate_class
from sgdlab.utils.code_digests import USER_PROBLEMS_DIRECTORY
from sgdlab.utils.errors import StudyError
from sgdlab.utils.global_state import isolate_global_state
from sgdlab.utils.inline_classes import is_inline

Sections = dict[str, dict[str, Any]]  # by their dotted keys; a later one overrides an earlier one
_ENTRY_KEYS = [field.alias or name for name, field in ProblemEntry.model_fields.items()]


def get_constructor_arguments(problem: Any) -> dict[str, Any]:
    """Return the validated arguments of the built-in `problem` that differ from their defaults.

    So the way in which a value was written does not change a cache key.
    """
    fields = type(problem).__pydantic_fields__.items()
    return {name: vars(problem)[name] for name, f in fields if vars(problem)[name] != f.default}


class ResolvedProblem:
    """A problem's validated `entry`, its `spec`, and an `instance` that has no data yet."""

    def __init__(
        self,
        name: str,
        path: Any,
        sections: Sections,
        default_key: str,
        images: ImagesEntry | None = None,
        inherited_keys: Collection[str] = (),
    ) -> None:
        """Resolve the problem `name`, whose class has the import path `path`, from `sections`.

        Errors attribute a field that no section has to `default_key`. `images` supplies the
        arguments for `source: folder`. The entry's `inherited_keys` override those of its variants.
        """
        self.name, self.key, self.inherited_keys = name, next(iter(sections)), set(inherited_keys)
        self._default_key, self._keys_by_field = default_key, dict[str, str]()
        self.problem_class, code = self._locate_class(path)
        self.is_built_in = path in BUILT_IN_PROBLEMS.values()
        values = self._merge_sections(sections, images, is_inline(path))
        with explain_validation_errors(self.get_key):
            self.entry = ProblemEntry(
                **self.problem_class.entry_defaults | values | {"class": path}
            )
            self.spec = ProblemSpec(path=path, args=values["args"], code=code)
            self.instance = self._create_instance()
        if self.is_built_in:
            args = get_constructor_arguments(self.instance)
            self.spec = self.spec.model_copy(update={"args": args})
        self._images_directory = images.folder if images else None

    def get_key(self, field: str) -> str:
        """Return the dotted key that sets `field`, for error messages."""
        return self._keys_by_field.get(field, f"{self._default_key}.{field}".lstrip("."))

    def get_variant_key(self, variant: str) -> str:
        """Return the dotted key of `variant`, for error messages."""
        return f"{self.key}.variants.{variant}"

    def get_epochs(self, variant: str, field: str = "epochs") -> int:
        """Return the value of `field`, `epochs` or `averaged_epochs`, for `variant`."""
        epochs = getattr(self.entry, field) or 1
        variant_epochs = getattr(self.entry.variants[variant], field, None)
        # The replay uses the entry's value, if there is one for this variant.
        is_inherited = self.inherited_keys and (isinstance(epochs, int) or variant in epochs)
        if variant_epochs and not is_inherited:
            return int(variant_epochs)
        if isinstance(epochs, dict) and variant not in epochs:
            key = self.get_key(field)
            raise StudyError(f"{key}.{variant} is missing; it has: {', '.join(epochs)}")
        return int(epochs[variant] if isinstance(epochs, dict) else epochs)

    def check_epochs(self, removed_variants: Collection[str] = ()) -> None:
        """Raise a StudyError for inconsistent lengths, or those of an unknown variant.

        Lengths for `removed_variants` are ignored.
        """
        for variant, variant_entry in self.entry.variants.items():
            epochs = self.get_epochs(variant)
            if (averaged_epochs := self.get_epochs(variant, "averaged_epochs")) > epochs:
                key = f"{self.get_key('averaged_epochs')}.{variant}"
                if averaged_epochs == variant_entry.averaged_epochs:
                    key = f"{self.get_variant_key(variant)}.averaged_epochs"
                raise StudyError(
                    f"{key} is {averaged_epochs}, longer than the run; allowed: at most "
                    f"{self.get_key('epochs')}.{variant} = {epochs}"
                )
        for field in ("epochs", "averaged_epochs"):
            if isinstance(by_variant := getattr(self.entry, field), dict):
                check_keys(self.get_key(field), by_variant, self.entry.variants, removed_variants)

    def create_spec_with_inputs(self) -> ProblemSpec:
        """Return `spec` with the entry's `files` and their digest, which reads those files."""
        key, files = self.get_key("files"), self.entry.files
        inputs = compute_inputs_digest(key, files, self._images_directory)
        return self.spec.model_copy(update={"files": files, "inputs": inputs})

    def _locate_class(self, path: Any) -> tuple[type[Problem], str]:
        if not isinstance(path, str):
            example = f"{USER_PROBLEMS_DIRECTORY}.{self.name}.{self.name.title()}"
            raise StudyError(f"{self.key}.class must be an import path, such as {example}")
        try:
            problem_class, code = locate_class(path, USER_PROBLEMS_DIRECTORY)
            if not issubclass(problem_class, Problem):
                raise StudyError("is not a subclass of sgdlab.Problem")
        except StudyError as error:
            raise StudyError(f"{self.key}.class is {path}, which {error}") from None
        return problem_class, code

    def _merge_sections(
        self, sections: Sections, images: ImagesEntry | None, is_instantiated: bool
    ) -> dict[str, Any]:
        """Return the entry's values. Constructor arguments among its keys move to `args`."""
        parameters = {} if is_instantiated else inspect.signature(self.problem_class).parameters
        takes_any_keyword = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        values, args = dict[str, Any](), dict[str, Any]()
        for key, section in sections.items():
            if not isinstance(section_args := section.get("args") or {}, dict):
                raise StudyError(f"{key}.args is {section_args!r}; must be a mapping")
            check_keys(key, section, _ENTRY_KEYS, parameters)
            extra_names = section_args if takes_any_keyword else ()
            check_keys(f"{key}.args", section_args, parameters, extra_names)
            values |= {name: value for name, value in section.items() if name in _ENTRY_KEYS}
            args |= {name: value for name, value in section.items() if name not in _ENTRY_KEYS}
            args |= section_args
            self._keys_by_field |= {name: f"{key}.{name}" for name in section}
            self._keys_by_field |= {n: f"{key}.args.{n}" for n in section_args.keys() - _ENTRY_KEYS}
        if (
            images
            and issubclass(self.problem_class, ImageProblem)
            and args.get("source") == FOLDER_SOURCE
        ):
            args = images.model_dump(include=set(parameters)) | args
        return values | {"args": args}

    def _create_instance(self) -> Problem:
        if self.is_built_in:
            return self.problem_class(**self.spec.args)
        with (
            report_user_errors(self.key, self.spec),
            explain_validation_errors(self.get_key),
            isolate_global_state(),
        ):
            return self.spec.build(0)
