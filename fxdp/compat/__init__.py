"""Drop-ins for ``torch.nn.parallel`` and PyTorch-Encoding, which keep the conventions of the code they replace."""
