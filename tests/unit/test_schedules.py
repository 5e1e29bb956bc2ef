"""Learning-rate schedules, against PyTorch's."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim import lr_scheduler

from sgdlab.core.schedules import PlateauSchedule, ShapedSchedule, apply_plateau_schedule


@given(total_steps=st.integers(2, 60), warmup=st.floats(0, 0.5), final=st.sampled_from([0, 0.1]))
def test_the_shapes_equal_pytorchs_schedulers(total_steps, warmup, final):
    warmup_steps = round(warmup * total_steps)
    decay_steps = total_steps - warmup_steps
    references = {
        "constant": lambda optimizer: lr_scheduler.ConstantLR(optimizer, 1),
        "linear": lambda optimizer: lr_scheduler.LinearLR(optimizer, 1, final, decay_steps),
        "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, decay_steps, final),
    }
    for shape, create_scheduler in references.items():
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
        scheduler = create_scheduler(optimizer)
        expected = [(step + 1) / warmup_steps for step in range(warmup_steps)]
        while len(expected) < total_steps:
            expected += scheduler.get_last_lr()
            optimizer.step()
            scheduler.step()
        schedule = ShapedSchedule(shape=shape, warmup=warmup, final=final)
        factors = [schedule.get_factor(step, total_steps) for step in range(total_steps)]
        assert factors == pytest.approx(expected)


@pytest.mark.parametrize(("loss", "expected_lr"), [(-9.5, 0.5), (-10.5, 0.5), (-12, 1)])
def test_a_negative_loss_must_decrease_by_min_fall_too(loss, expected_lr):
    schedule = PlateauSchedule(every=1, watch="train_loss", min_fall=0.1, divide_by=2)
    assert apply_plateau_schedule(schedule, {"lr": 1}, [-10, loss]) == {"lr": expected_lr}
