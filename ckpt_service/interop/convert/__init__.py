"""Importing and exporting, in bounded memory."""
