"""Stepping inside backward, on one process or several, without Lightning."""
