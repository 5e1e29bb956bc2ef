"""The autoencoder's figure of reconstructions."""

from collections.abc import Iterator

import numpy as np

from sgdlab.core.presentation import FigureResults, Picture
from sgdlab.problems.autoencoder.samples import decode_samples
from sgdlab.utils.plotting import create_wrapped_panels, escape_figure_text


def plot_reconstructions(results: FigureResults) -> Iterator[Picture]:
    """Yield a figure of the samples in `results`, if there are any."""
    samples = results.samples()
    variants = list(dict.fromkeys(variant for variant, _ in samples))
    if not variants:
        return
    metadata = results.metadata
    panel_height = 0.42 * (len(metadata.optimizers) + 1) + 0.3
    figure, panels = create_wrapped_panels(len(variants), 2, panel_height)
    for axes, variant in zip(panels, variants, strict=True):
        samples_by_label = {
            escape_figure_text(metadata.get_label(optimizer)): sample
            for (sample_variant, optimizer), sample in samples.items()
            if sample_variant == variant
        }
        rows = [decode_samples(next(iter(samples_by_label.values())), "originals")]
        rows += [decode_samples(sample, "reconstructions") for sample in samples_by_label.values()]
        mosaic = np.vstack([np.hstack(list(images)) for images in rows])
        axes.imshow(mosaic, cmap="gray_r", vmin=0, vmax=255, interpolation="none")
        row_centers = (np.arange(len(rows)) + 0.5) * rows[0].shape[1]
        axes.set_yticks(row_centers, ["original", *samples_by_label])
        axes.set(xticks=[], title=metadata.get_variant_title(variant))
        axes.grid(False)
    yield Picture("reconstructions", "Test images and their reconstructions (first seed)", figure)
