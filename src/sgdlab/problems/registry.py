"""The import paths of the built-in problems, by the name of their section in `params.yaml`."""

BUILT_IN_PROBLEMS = {
    "autoencoder": "sgdlab.problems.autoencoder.Autoencoder",
    "resnet": "sgdlab.problems.resnet.ResNet",
}
