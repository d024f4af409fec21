"""LightningModules, their callbacks and checkpoints, and the LightningCLI that runs them."""
