"""The virtual GPU. Its tensors, streams and memory are in csrc/device; this is the rest."""
