"""The pipeline form: each layer stays on its device, and the shards of a batch pass through all devices in turn."""
