"""How a rank finds the other ranks, its coordinator and its keeper, and stays in touch with them."""
