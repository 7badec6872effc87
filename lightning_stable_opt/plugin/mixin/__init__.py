"""What `OptimizerConfigMixin` does during a fit, and keeps in a checkpoint."""

from lightning_stable_opt._moved import forward_old_names

forward_old_names(__name__)
