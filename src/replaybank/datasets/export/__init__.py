"""Writing any source in a published layout."""
