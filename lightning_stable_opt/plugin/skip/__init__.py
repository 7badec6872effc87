"""How `SkipSpikes` keeps a bad batch or a bad step from the weights."""
