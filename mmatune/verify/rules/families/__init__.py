"""Each family's module has the rules that hold for it alone, as `RULES`."""
