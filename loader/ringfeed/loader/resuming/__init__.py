"""Going on from saved states."""
