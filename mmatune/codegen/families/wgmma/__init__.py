"""The wgmma kernel."""
