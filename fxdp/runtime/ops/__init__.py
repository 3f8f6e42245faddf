"""The operators that passes put into a graph in place of torch's own.

Each gives the result of the torch call that it replaces. It copies a user's tensor to another device only through a
`Split`.
"""
