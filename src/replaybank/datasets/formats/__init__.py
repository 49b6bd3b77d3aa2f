"""What the arrays of each dataset format mean. A format's module turns them into `Table`s."""
