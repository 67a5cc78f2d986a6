"""Running tasks: on worker processes, or in this one."""
