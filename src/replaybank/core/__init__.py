"""What both runtimes share: records, options, layouts and input checks."""
