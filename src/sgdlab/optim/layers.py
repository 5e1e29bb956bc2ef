"""Finds a model's hidden layers, by tracing the data flow of one forward pass."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_PRODUCT_PATTERN = re.compile(r"(mm|mv|dot)_?$|convolution|rnn|linear")
_LOOKUP_PATTERN = re.compile(r"embedding|index|gather")


class Layers(NamedTuple):
    """Parameters with two or more dimensions, by their role."""

    hidden: set[Tensor]
    stacks: set[Tensor]  # their last two dimensions are matrices, unlike a convolution's filters


class _Origin(NamedTuple):
    """The names of the matrices from which a tensor was computed."""

    is_activation: bool = False  # it depends on the batch
    names: frozenset[str] = frozenset()  # of an activation: the layers that it has passed through


class _LayerTracer(TorchDispatchMode):
    def __init__(self, matrices: dict[str, nn.Parameter], batch: Iterable[Tensor]) -> None:
        super().__init__()
        self._matrices = matrices
        self._origins = {tensor: _Origin(True) for tensor in batch}
        self._origins |= {matrix: _Origin(False, frozenset([n])) for n, matrix in matrices.items()}
        # For each layer that was applied, the layers that precede it.
        self.upstream: dict[str, set[str]] = defaultdict(set)
        self.used_names = set[str]()
        self.table_names = set[str]()  # of the matrices that were indexed, as an embedding is
        self.filter_names = set[str]()  # of the matrices that a convolution used

    def __torch_dispatch__(self, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        inputs = [leaf for leaf in tree_leaves([args, kwargs]) if isinstance(leaf, Tensor)]
        origin = self._propagate_origin(operation.overloadpacket.__name__, inputs)
        for output in tree_leaves(result):
            if isinstance(output, Tensor):
                self._origins[output] = origin
        return result

    def _propagate_origin(self, operation: str, inputs: list[Tensor]) -> _Origin:
        origins = [self._origins.get(tensor, _Origin()) for tensor in inputs]
        upstream = frozenset[str]().union(*(o.names for o in origins if o.is_activation))
        operands = frozenset[str]().union(*(o.names for o in origins if not o.is_activation))
        is_lookup = bool(operands and _LOOKUP_PATTERN.search(operation))
        selects_matrices = is_lookup and all(self._matrices[name].ndim > 2 for name in operands)
        if selects_matrices or not any(origin.is_activation for origin in origins):
            return _Origin(False, operands)
        self.used_names |= operands
        if not (is_lookup or _PRODUCT_PATTERN.search(operation)):
            return _Origin(True, upstream)
        for name in operands:
            self.upstream[name] |= upstream - {name}
        self.table_names |= operands if is_lookup else set()
        self.filter_names |= operands if "convolution" in operation else set()
        return _Origin(True, upstream | operands)


def find_layers(
    parameters: dict[str, Any],
    traced_model: nn.Module,
    compute_loss: Callable[..., Any],
    batch: list[Tensor],
) -> Layers:
    """Return the roles of the named `parameters`, by tracing `compute_loss(traced_model, *batch)`.

    `traced_model` is a disposable model with the same parameter names. A hidden layer multiplies
    another layer's output, and is not an output layer. If none exists, input layers qualify.
    """
    matrices = {name: matrix for name, matrix in traced_model.named_parameters() if matrix.ndim > 1}
    with _LayerTracer(matrices, batch) as tracer:
        compute_loss(traced_model, *batch)
    modules = [m for m in traced_model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
    embeddings = {module.weight for module in modules}
    trainable = {n for n, m in matrices.items() if m.requires_grad and m not in embeddings}
    before_output = set[str]().union(*tracer.upstream.values()) & trainable - tracer.table_names
    hidden = {name for name in before_output if tracer.upstream[name]} or before_output
    hidden |= trainable - tracer.used_names  # such as an expert that gets no sample of `batch`
    multiplied = tracer.upstream.keys() - tracer.filter_names
    return Layers(
        {parameters[name] for name in hidden},
        {parameters[name] for name in multiplied if matrices[name].ndim > 2},
    )
