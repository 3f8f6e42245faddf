"""Speed of fxdp beside stock DataParallel. Run ``python -m benchmarks.step --help``."""
