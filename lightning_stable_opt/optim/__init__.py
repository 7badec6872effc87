"""The optimizers, and the one way that all their steps take: `update`, then `fused`, then `plan`."""
