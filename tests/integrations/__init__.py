"""The plug-ins, against the real frameworks."""
