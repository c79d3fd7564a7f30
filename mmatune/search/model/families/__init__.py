"""Each family's module has `describe`, which gives the `Work` of one of its plans."""
