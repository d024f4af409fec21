"""Files → one table of samples → batches."""
