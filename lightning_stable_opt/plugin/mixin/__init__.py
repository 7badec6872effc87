"""What `OptimizerConfigMixin` does during a fit, and keeps in a checkpoint."""
