"""A DeepSpeed engine as a module, an optimizer and a few values. Touches private attributes, with no import."""
