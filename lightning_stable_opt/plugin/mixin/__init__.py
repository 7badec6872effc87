"""What `OptimizerConfigMixin` does during a fit, and keeps in a checkpoint."""

from lightning_stable_opt._moved import forward_names

forward_names(__name__)
