"""The workers' side: the process of a device, and the processes that fork it."""
