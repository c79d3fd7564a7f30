"""From PTX text to a flat list of decoded operations."""
