"""Saving in the background, while writes go on.

The save reads the store without its lock, as the steps lay at one moment (`snapshot`). A step does not change until it
is pushed out, updated or cut. So the save keeps ahead of the writers, and copies aside the steps that they will push
out next. An update first copies what it replaces. A writer waits only if it gets to a step that the save still needs
(`guard`). That works alike for writers in other processes.
"""
