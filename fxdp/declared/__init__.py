"""Code that fxdp cannot look into, and that someone has declared to treat samples apart.

``registry`` holds the declarations. In a trace, a declared call becomes one node, whose target is a `DeclaredCall`
(``call``). ``arguments`` takes that call's arguments apart, and ``probe`` learns the shapes of its results.
In an opened model, ``interception`` shows fxdp the calls that plain Python makes.
"""
