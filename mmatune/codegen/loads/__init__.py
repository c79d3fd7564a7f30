"""From global memory into the ring of stages."""
