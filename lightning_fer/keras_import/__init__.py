"""Reading the authors' Keras files without Keras. A file is untrusted input: nothing in it is executed."""
