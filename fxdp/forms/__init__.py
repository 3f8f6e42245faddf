"""The two forms of a parallel program, and the choice between them."""
