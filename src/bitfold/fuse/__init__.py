"""The fuse stage: fold what trained into the weights."""
