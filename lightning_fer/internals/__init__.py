"""Every use of a library's private names, each with its reason. tests/test_internals.py fails when one changes."""
