"""`MemoryReport`: record the allocations of a step, find its peak, and replay them with each change."""
