"""Metrics, confidence intervals, figures and reports computed from prediction tables."""
