"""What cache keys, and the digests of source files and of objects in memory, depend on."""

import sys

import numpy as np
import pytest
import torch

from sgdlab.optim.built_in import create_built_in_spec
from sgdlab.utils.code_digests import compute_code_digest
from sgdlab.utils.value_digests import compute_value_digest
from tests.helpers import create_small_run

SOURCE = """
class Mine(sgdlab.Problem):
    def loss(self, x):
        if x is ...:
            raise ValueError("no x")
        print(next(x))
        return f"{x:>{1}}", {"a": 1, **x}, None
    def figures(self, results):
        return 1
class Other:
    def figures(self):
        return 2
"""
NOTEBOOK = """
import functools, numpy as np, torch, sgdlab
SCALE, UNUSED, TABLE, WEIGHTS = 2, 5, np.arange(3), torch.ones(2, dtype=torch.bfloat16)

@functools.cache
def scale(x, power=1):
    class Local: pass
    return SCALE * x**power if x in {"relu", "gelu", "tanh"} else torch.neg(x)

class Block(torch.nn.Module):
    names = {"a", "b", "c"}
    def forward(self, x):
        return super().forward(x).tanh()

def create_factor(factor):
    return lambda x: factor * x

class Mine(sgdlab.Problem):
    multiply = staticmethod(create_factor(7))
    @property
    def width(self):
        return 64
    def model(self, data):
        return Block(), Mine, [scale(row) for row in TABLE], WEIGHTS, torch.relu
    def figures(self, results):
        return "plot"
"""


def test_a_key_covers_every_input_of_a_run_and_nothing_else():
    def compute_key(checksum="a", **changes):
        return create_small_run(**changes).compute_cache_key(checksum)

    changes = [
        *({"seed": 1}, {"replicate": 1}, {"epochs": 3}, {"checksum": "b"}, {"depth": 14}),
        *({"optimizer": "nag"}, {"hyperparameters": {"lr": 0.005, "momentum": 0.7}}, {"clip": 1}),
        *({"schedule": "linear"}, {"kernels": False}, {"precision": "bf16"}, {}),
    ]
    assert len({compute_key(**change) for change in changes}) == len(changes)
    reordered = {"momentum": 0.8, "lr": 0.005}
    assert compute_key(hyperparameters=reordered) == compute_key(keep_weights=True) == compute_key()
    renamed = create_built_in_spec("hb").model_copy(update={"name": "other"})
    assert compute_key(optimizer=renamed, hyperparameters=reordered) == compute_key()


@pytest.mark.parametrize(
    ("old", "new", "is_equal"),
    [
        ("    def loss", '    """Words."""\n\n    # More.\n    def loss', True),
        ('{"a": 1, **x}', "{\n'a':1,**x,}", True),
        ("return 1", "return 3", True),
        ('"no x"', 'f"x is {x}"', True),
        ("ValueError", "TypeError", False),
        ("next(x)", "x", False),
        ("return 2", "return 3", False),
        ('"a": 1', '"a": 1.0', False),
        ('"a": 1', '"a": "1"', False),
        ("None", "0", False),
        (">{1}", "<{1}", False),
    ],
)
def test_a_files_digest_ignores_only_what_cannot_change_a_run(old, new, is_equal, tmp_path):
    assert old in SOURCE
    (tmp_path / "a.py").write_text(SOURCE)
    (tmp_path / "b.py").write_text(SOURCE.replace(old, new))
    first, second = (compute_code_digest([tmp_path / name]) for name in ("a.py", "b.py"))
    assert (first == second) == is_equal


def compute_notebook_digest(source, file_name):
    namespace = {"__name__": "__main__"}
    exec(compile(source, file_name, "exec"), namespace)
    return compute_value_digest(namespace["Mine"])[0]


@pytest.mark.parametrize(
    ("old", "new", "is_equal"),
    [
        ("@functools", "# A comment.\n\n\n@functools", True),
        ("    class Local", '    "A docstring."\n    class Local', True),
        (
            "import functools, numpy as np, torch,",
            "torch = __import__('torch')\nimport functools, numpy as np,",
            True,
        ),
        ('"gelu"', '"silu"', False),
        ("x in {", "x not in {", False),
        ("2, 5,", "2, 6,", True),
        ('"plot"', '"other"', True),
        ('"a", "b", "c"', '"c", "b", "a"', True),
        ("2, 5,", "3, 5,", False),
        ("power=1", "power=2", False),
        ("SCALE * x", "SCALE + x", False),
        (".tanh", ".sigmoid", False),
        ("factor(7)", "factor(8)", False),
        ("64", "65", False),
        ("arange(3)", "arange(1, 4)", False),
        ("torch.ones", "torch.zeros", False),
        ("torch.relu", "torch.selu", False),
    ],
)
def test_a_notebook_classs_digest_covers_all_that_it_refers_to(old, new, is_equal):
    assert old in NOTEBOOK
    edited_digest = compute_notebook_digest(NOTEBOOK.replace(old, new), "<cell 2>")
    assert (edited_digest == compute_notebook_digest(NOTEBOOK, "<cell 1>")) == is_equal


def test_a_modules_digest_depends_on_its_values_and_not_on_its_address():
    def compute_module_digest(seed):
        torch.manual_seed(seed)
        return compute_value_digest([torch.nn.Linear(3, 2), np.random.default_rng(0)])[0]

    assert compute_module_digest(0) == compute_module_digest(0) != compute_module_digest(1)


def test_instantiating_an_optimizer_does_not_change_its_digest():
    class Base(torch.optim.Optimizer):
        def step(self):
            pass

    class Derived(Base):
        pass

    digest = compute_value_digest([Base, Derived])
    for optimizer_class in (Derived, Base):
        optimizer_class([torch.zeros(1)], {})
        assert compute_value_digest([Base, Derived]) == digest


@pytest.mark.parametrize(
    "source",
    [
        "def Mine():\n    import helpers.sizes\n    return helpers.sizes.WIDTH",
        "import helpers.sizes\ndef Mine():\n    return helpers.sizes.WIDTH",
    ],
    ids=["inside a function", "without __init__.py"],
)
def test_a_digest_covers_an_imported_local_module(source, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "helpers").mkdir()
    digests = []
    for width in (8, 16, 8):
        (tmp_path / "helpers/sizes.py").write_text(f"WIDTH = {width}\n")
        digests.append(compute_notebook_digest(source, "<cell>"))
        for name in ("helpers", "helpers.sizes"):
            sys.modules.pop(name, None)
    assert digests[0] == digests[2] != digests[1]
