"""What all runtimes share: records, options, layouts and input checks."""
