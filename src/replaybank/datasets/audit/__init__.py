"""What `Dataset.report` and the statistics are made from."""
