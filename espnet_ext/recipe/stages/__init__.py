"""One module for each kind of artifact that the stages build."""
