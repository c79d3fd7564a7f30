"""Facts about the hardware: types, instructions, shared-memory layouts and cards."""
