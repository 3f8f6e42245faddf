"""The GPUs for a test's replicas. They repeat where the machine has too few."""

import torch

CARDS = [index % max(torch.cuda.device_count(), 1) for index in range(3)]
TWO = CARDS[:2]
