"""The pool of workers, and the tasks that it runs."""
