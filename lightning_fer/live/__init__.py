"""The server, and receivers for headset streams."""
