"""The graph form: trace the whole batch, compile the trace, and remember what worked."""
