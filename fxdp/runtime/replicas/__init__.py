"""The replica form: copies of the model, run by persistent threads."""
