"""Any range of an Arrow file's rows: viewed in a map, or fetched without the rest."""
