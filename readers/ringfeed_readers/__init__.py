"""File formats for ringfeed. Nothing here knows of processes, shuffling, ranks or torch."""
