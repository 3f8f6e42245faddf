"""Islands: a model that cannot be captured runs once as plain Python, and each part that can be is spread.

``interception`` sees that code's calls of modules, ``scope`` spreads them and its heavy functions, ``registry`` keeps
what is learnt about each, ``work`` counts multiply-adds, and ``record`` gathers
one call's findings for the report.
"""
