"""The `csv` format: rows of cells, separated by commas, tabs or the like."""
