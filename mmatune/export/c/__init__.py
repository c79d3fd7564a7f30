"""A cubin with a C header that launches it."""
