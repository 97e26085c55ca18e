"""Other tools' formats, in and out. Each reader gives a tree of plain data and lazy tensors."""
