"""Sources that no format reads: rows in memory or in maps, and some of another source's."""
