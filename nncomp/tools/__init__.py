"""What surrounds a compile: its cache, tuning, profiling, sample inputs and custom ops."""
