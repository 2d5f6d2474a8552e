"""The graph rewrites: fusing composites, and dropping calls whose results nothing reads."""
