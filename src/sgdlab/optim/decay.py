"""The initial values of the search for an optimizer's weight decay."""

from sgdlab.optim.spec import OptimizerSpec

# A step shrinks the weights by lr × weight_decay, and SGD's typical learning rate is this multiple
# of AdamW's. So a decoupled decay must be this multiple of an L2 coefficient to have its effect.
DECOUPLED_FACTOR = 100
# A problem's `weight_decay` of this size or more is already on the scale of a decoupled decay.
MAX_INITIAL_DECOUPLED_DECAY = 0.1


def get_decay_grid(spec: OptimizerSpec, weight_decay: float) -> list[float]:
    """Return the initial decay of `spec` for a problem's `weight_decay`, and a second value.

    The second value only determines the scale of the search.
    """
    initial_decay = weight_decay
    if spec.decoupled_decay:
        scaled_decay = float(f"{DECOUPLED_FACTOR * weight_decay:.3g}")
        initial_decay = max(weight_decay, min(scaled_decay, MAX_INITIAL_DECOUPLED_DECAY))
    return [initial_decay, initial_decay / 10]
