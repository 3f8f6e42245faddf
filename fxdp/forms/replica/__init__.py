"""The replica form: a copy of the model runs the user's code on each shard, in a thread of its own."""
