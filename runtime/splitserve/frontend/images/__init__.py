"""From the images of a request to the pictures that an engine encodes."""
