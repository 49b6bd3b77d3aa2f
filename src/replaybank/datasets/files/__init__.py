"""File types (HDF5, npz, Arrow) and mappings as trees of unread arrays. Nothing here knows about steps."""
