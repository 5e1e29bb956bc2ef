"""The two papers' protocols, published values and claims, and the replay."""
