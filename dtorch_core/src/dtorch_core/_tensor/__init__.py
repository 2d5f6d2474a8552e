"""`dt.Tensor`: making one, its views and writes, and saving it."""
