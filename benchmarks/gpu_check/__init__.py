"""`make gpu-check`: the tests, the demo and the benchmarks on a GPU, in one report.

The modules that import torch run as processes of their own. The rest uses only the standard library, so
that it can still report when torch crashes or hangs.
"""
