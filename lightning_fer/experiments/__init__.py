"""Commands that train and evaluate several models."""
