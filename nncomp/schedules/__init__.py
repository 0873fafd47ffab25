"""How one op becomes a fast kernel. Experimental: the interface may change in any release."""
