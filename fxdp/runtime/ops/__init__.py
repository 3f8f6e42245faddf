"""The operators that passes put into a graph in place of torch's own."""
