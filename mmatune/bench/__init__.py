"""The suite of shapes, its scorecard, and the hardware checklist."""
