from mmatune.tune.validation import validate_rows as vet

__all__ = ["vet"]
