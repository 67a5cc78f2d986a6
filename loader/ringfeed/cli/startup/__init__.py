"""The folder that `ringfeed run` puts on PYTHONPATH. A module here would hide one of a user's."""
