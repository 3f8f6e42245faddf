"""Text generation: whether a decoding loop is spread, and replaying its steps where it is not."""
