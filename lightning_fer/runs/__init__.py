"""What is stored: run directories, their settings, and the checkpoint format."""
