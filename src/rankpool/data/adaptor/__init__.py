"""Any map-style `Dataset` of images, and arrays, as our data."""
