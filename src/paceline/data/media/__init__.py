"""Video and images: decoding, and pairing frames with rows."""
