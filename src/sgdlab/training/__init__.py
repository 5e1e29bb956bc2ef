"""The training loop, the PyTorch trainer, and the checks of a user's problem."""
