"""What `GradNormMonitor` makes of the optimizers' reports."""

from lightning_stable_opt._moved import forward_old_names

forward_old_names(__name__)
