"""How a checkpoint is quantised: where it says so, in whose spelling, and what that makes of each layer."""
