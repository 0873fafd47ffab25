"""What the front ends share: reading files, following sizes, and layers as typed functions."""
