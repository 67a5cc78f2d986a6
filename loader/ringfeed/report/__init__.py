"""What users are shown: previews, progress and stats."""
