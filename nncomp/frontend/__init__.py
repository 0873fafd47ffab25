"""Front ends: a model file in, a Graph out. They translate, and do not optimise."""
