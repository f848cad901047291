"""What to do next, decided with no I/O. The controller, `up` and `render` all run this one plan."""
