"""The built-in optimizers, and the specification, probing and construction of any optimizer."""
