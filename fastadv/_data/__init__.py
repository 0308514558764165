"""Sources of rows: they split any container into blocks, and map functions over the blocks."""
