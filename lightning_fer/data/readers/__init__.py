"""Readers for the supported data formats."""
