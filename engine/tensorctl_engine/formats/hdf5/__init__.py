"""HDF5, by itself or inside a .keras archive."""

from tensorctl_engine.formats.hdf5.reader import read, read_zip

__all__ = ["read", "read_zip"]
