"""What `GradNormMonitor` makes of the optimizers' reports."""

from lightning_stable_opt._moved import forward_names

forward_names(__name__)
