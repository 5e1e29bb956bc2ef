"""A reference implementation of the ResNet's input pipeline."""

import torch
from PIL import Image
from torchvision.transforms import functional as transforms


def compute_reference_inputs(images, batch, padding):
    """Return the network's inputs for `batch`, computed one image at a time by torchvision."""
    mean, deviation = (images / 255).mean((0, 1, 2)), (images / 255).std((0, 1, 2))
    inputs = []
    for index, top, left, flipped in batch.T.tolist():
        image = transforms.pad(Image.fromarray(images[index]), padding)
        image = transforms.crop(image, top, left, *images.shape[1:3])
        image = transforms.to_tensor(transforms.hflip(image) if flipped else image)
        inputs.append(transforms.normalize(image, mean.tolist(), deviation.tolist()))
    return torch.stack(inputs)
