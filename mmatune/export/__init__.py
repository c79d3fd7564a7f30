"""Writing a kernel out for other programs."""

from mmatune.export.files import Export, check_folder, write_bundle, write_export

__all__ = ["Export", "check_folder", "write_bundle", "write_export"]
