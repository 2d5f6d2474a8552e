"""Replacements for code of torch and transformers that would not run well on distributed tensors."""
