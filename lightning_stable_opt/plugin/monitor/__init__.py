"""What `GradNormMonitor` makes of the optimizers' reports."""
