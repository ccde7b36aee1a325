"""What the tasks that train on rows share."""
