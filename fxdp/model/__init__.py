"""The user's model as an object: what it refers to, its methods, and the wrappers around it."""
