"""Having all ranks act at one step boundary: for an operator, the clock or a node that is about to go."""
