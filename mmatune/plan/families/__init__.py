"""Each family's module has its subclass of a pipeline's plan, as `PLAN`."""
