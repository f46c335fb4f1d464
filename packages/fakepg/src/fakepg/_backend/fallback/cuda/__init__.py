"""With no C++ core there is no virtual GPU. This runs a CUDA script on host tensors instead."""
