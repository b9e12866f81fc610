"""Mathematics on tensors: models, trajectories, gradients and methods. No files or network."""
