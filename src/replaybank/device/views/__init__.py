"""The views: what is read around the steps that were drawn or named. Each takes flat places."""
