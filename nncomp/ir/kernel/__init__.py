"""The kernel IR: loops over explicit vectors. Experimental: it may change in any release."""
