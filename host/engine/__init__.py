"""The scheduler, the KV cache manager and the step loop. It holds no tensors."""
