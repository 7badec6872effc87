"""What `GradientRelease` does during a fit."""
