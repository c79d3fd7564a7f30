"""Adding partial sums: promotion within a CTA, and split-K across CTAs."""
