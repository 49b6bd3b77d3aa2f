"""From a source's tables to episodes: which rows are steps, and reading them in order."""
