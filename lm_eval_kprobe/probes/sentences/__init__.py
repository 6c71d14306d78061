"""Choice between sentences: CATS and its dual tests."""
